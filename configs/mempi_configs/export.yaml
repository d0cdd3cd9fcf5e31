# The options and their defaults are in schema/export_serve.py.
defaults:
  - export_schema
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  help:
    app_name: mempi-export
    header: "mempi-export: turn a checkpoint into a guide folder with a model card.\n"
