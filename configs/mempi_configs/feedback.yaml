# The options and their defaults are in schema/export_serve.py.
defaults:
  - feedback_schema
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  help:
    app_name: mempi-feedback
    header: "mempi-feedback: report a served guide's effect, update it from feedback, or go back.\n"
