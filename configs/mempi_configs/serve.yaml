# The options and their defaults are in schema/export_serve.py.
defaults:
  - serve_schema
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  help:
    app_name: mempi-serve
    header: "mempi-serve: serve a guide over HTTP.\n"
