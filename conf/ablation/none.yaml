# @package _global_
# Everything on.
system: {}
