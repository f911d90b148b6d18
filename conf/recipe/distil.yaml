# @package _global_
# Distils train.teacher into the model that model.path names, with a twentieth of the rows held out.
data:
  holdout: ${if_set:${data.eval_path},null,0.05}
train:
  loss: distil
  batch_size: 64
optim:
  schedule: cosine
  warmup_ratio: 0.1
