# The keys, their types and their defaults are the dataclasses in megatrain/config.py.
defaults:
  - schema
  - system: megatrain
  - model: tiny
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${results_dir}/.sweeps/${now:%Y%m%d-%H%M%S}
    subdir: .
  help:
    app_name: megatrain
    template: |
      Train a language model on one GPU, and record how it went.

        megatrain                                       a tiny model on built-in text
        megatrain model=14b                             a measured run on random tokens
        megatrain model.path=NAME data.path=rows.jsonl  a Hugging Face model on your rows
        megatrain -m model=3b,7b                        a sweep

      Groups (group=option):

      $APP_CONFIG_GROUPS
      Settings (key=value; null is chosen from the model and the machine):

      $CONFIG
