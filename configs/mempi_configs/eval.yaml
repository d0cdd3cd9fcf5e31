# The options and their defaults are in schema/evaluation.py.
defaults:
  - eval_schema
  - common
  - _self_
  - env: errands
  - agent: local
  - memory: [none, prompted, retrieval, retrieval_gated, mem0, memrl, memory_r1, parammem, parammem_prefix,
      memory_tool, self_critique, peam, distilled, shuffled, random_gate, mempi_forced, mempi, consolidating, retry,
      reflexion, paramagent, paramagent_plus, mempi_retry, expert_iteration, gepa]
  - llm: null
  - logger: files
  - distributed: single
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    app_name: mempi-eval
    header: "mempi-eval: compare memories on the same tasks.\n"
