# The keys, their types and their defaults are declared in megatrain/config/schema.py and megatrain/settings.py.
defaults:
  - schema
  - repeats
  - experiment: null
  - system: megatrain
  - model: tiny
  - ablation: null
  - recipe: null
  - card: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${results_dir}/.sweeps/${now:%Y%m%d-%H%M%S-%f}
    subdir: .
  callbacks:
    sweep:
      _target_: megatrain.cli.sweep.Sweep
  help:
    app_name: megatrain
    template: |
      Train a language model on one GPU, and record how it went.

        megatrain                                       a tiny model on built-in text
        megatrain model=14b                             a measured run on random tokens
        megatrain model.path=NAME data.path=rows.jsonl  a Hugging Face model on your rows
        megatrain mine.yaml                             your own file of settings, or a record
        megatrain task=rows data.path=rows.jsonl        your rows as they would be trained
        megatrain -m system=megatrain,zero3 model=3b    a sweep
        megatrain -m experiment=long_context            one of the paper's tables
        megatrain task=plan model=120b                  what it needs, and what fits
        megatrain task=report                           tables and plots from the records

      Groups (group=option):

      $APP_CONFIG_GROUPS
      Settings (key=value; one with no default is off, or is chosen from the model and the machine):
      ${key_help:}
