defaults:
  - train_schema
  - common
  - _self_
  - env: errands
  - agent: local
  - hinter: quote
  - guide: smollm2
  - algo: grpo
  - memory: [none, retrieval, distilled, mempi, mempi_forced]
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

memories: [none, retrieval, distilled, mempi_forced, mempi]
tokenizer: ${guide.model} # counts every memory's hint tokens
stage_dir: outputs/stages # banks and Stage 1 guides, shared between runs

distill: # Stage 1
  enabled: true
  epochs: 6
  learning_rate: 1.5e-3
  batch_size: 8 # prompts, each with all its hints

hydra:
  help:
    app_name: mempi-train
    header: "mempi-train: collect a bank, distil it, reinforce, export the guide, and compare it.\n"
