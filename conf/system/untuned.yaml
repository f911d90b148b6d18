# @package _global_
# No training: the model's answers are scored as it is.
task: score
