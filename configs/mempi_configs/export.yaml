defaults:
  - export_schema
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

checkpoint: ??? # a checkpoint, a guide, or a run's folder, which stands for its best
output_dir: ???
merge: false # fold the adapter into the model, which then loads in plain transformers
dtype: float32 # of merged weights, or bfloat16
device: cpu
push_to: null # a repository on the Hugging Face Hub, as owner/name
private: true

hydra:
  output_subdir: null
  run:
    dir: .
  help:
    app_name: mempi-export
    header: "mempi-export: turn a checkpoint into a guide folder with a model card.\n"
