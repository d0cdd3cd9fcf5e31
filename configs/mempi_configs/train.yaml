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
  - memory: [none, prompted, retrieval, retrieval_gated, mem0, memrl, memory_r1, parammem, parammem_prefix,
      memory_tool, self_critique, peam, distilled, shuffled, random_gate, mempi_forced, mempi, consolidating, retry,
      reflexion, paramagent, paramagent_plus, mempi_retry]
  - llm: null
  - logger: files
  - distributed: single
  - experiment: null
  - ablation: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

memories: [none, retrieval, distilled, mempi_forced, mempi]
tokenizer: ${guide.model} # counts every memory's hint tokens
eval_agent: null # the agent of the final comparison, if another: agent@eval_agent=openai
logs: null # a file or folder of existing logs to build the bank from, instead of playing
stop_after: null # bank or distill
dry_run: false # check the set-up and estimate the cost, without loading weights

checkpoints:
  keep: 2 # the newest of Stage 2; the best is kept as well
  distill_every: 50 # steps between two saves in Stage 1

sampler:
  engine: guide # or vllm, on a GPU
  gpu_memory_share: 0.3 # for vLLM

collect:
  # explore; reference: the tasks' own solutions; auto: those, where the suite has any; null: each env's collect_source
  source: null
  tries: 8 # the first is the agent's best guess; a solved task gets no more
  temperature: 1.0 # of the later tries
  success_reward: 1.0 # in logs, a reward of at least this is a success
  unlabelled: success # or failure: the outcome of a logged episode that states none

distill: # Stage 1
  enabled: true
  epochs: 6
  learning_rate: 1.5e-3
  batch_size: 8 # prompts, each with all its hints

hydra:
  help:
    app_name: mempi-train
    header: "mempi-train: collect a bank, distil it, reinforce, export the guide, and compare it.\n"
