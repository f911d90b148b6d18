# The reference workload: about the most that ZeRO-3 fits in 128 GiB of RAM.
defaults:
  - 14b
  - _self_

layers: 12
