defaults:
  - eval_schema
  - common
  - _self_
  - env: errands
  - agent: local
  - memory: [none, prompted, retrieval, retrieval_gated, mem0, memrl, memory_r1, parammem, parammem_prefix,
      memory_tool, self_critique, peam, distilled, shuffled, random_gate, mempi_forced, mempi, consolidating, retry,
      reflexion, paramagent, paramagent_plus, mempi_retry]
  - llm: null
  - logger: files
  - distributed: single
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

memories: [none] # or [all]
merge: [] # run folders, or patterns for them, to put in one table instead of playing
run: null # a training run's folder, which supplies the bank and the guides
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct # counts every memory's hint tokens

hydra:
  help:
    app_name: mempi-eval
    header: "mempi-eval: compare memories on the same tasks.\n"
