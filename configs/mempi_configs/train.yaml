# The options and their defaults are in schema/training.py and schema/evaluation.py.
defaults:
  - train_schema
  - common
  - _self_
  - env: errands
  - agent: local
  - agent@eval_agent: null
  - hinter: quote
  - guide: smollm2
  - algo: grpo
  - optional schema/ablated@algo: ${algo}_${ablation} # a choice that the ablation's algorithm names otherwise
  - memory: [none, prompted, retrieval, retrieval_gated, mem0, memrl, memory_r1, parammem, parammem_prefix,
      memory_tool, self_critique, peam, distilled, shuffled, random_gate, mempi_forced, mempi, consolidating, retry,
      reflexion, paramagent, paramagent_plus, mempi_retry, expert_iteration, gepa]
  - llm: null
  - logger: files
  - distributed: single
  - experiment: null
  - ablation: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    app_name: mempi-train
    header: "mempi-train: collect a bank, distil it, reinforce, export the guide, and compare it.\n"
