defaults:
  - eval_schema
  - common
  - _self_
  - env: errands
  - agent: local
  - memory: [none, retrieval, distilled, mempi, mempi_forced]
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

memories: [none]
run: null # a training run's folder, which supplies the bank and the guides
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct # counts every memory's hint tokens

hydra:
  help:
    app_name: mempi-eval
    header: "mempi-eval: compare memories on the same tasks.\n"
