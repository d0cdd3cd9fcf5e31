# @package _global_
# mempi-train experiment=crafter: PEAM with a vision-language model, beside a scripted planner. No guide is trained.
defaults:
  - /memory/peam@memory.peam_shared
  - /memory/peam@memory.peam_cloning
  - override /env: crafter
  - override /agent: erring_planner
  - _self_

env: {worlds: 12}
max_tasks: {train: 72, validation: 24, test: 48}
hinter: {max_steps: 16, observations: false} # a hint is the whole plan
distill: {enabled: false}
algo: {steps: 0}
memories: [none, retrieval, peam_shared, peam_cloning, peam]
compare: {baselines: [peam]}
memory_models: {small: HuggingFaceTB/SmolVLM-256M-Instruct}
memory:
  retrieval: {method: [bm25, embedding]}
  peam: &crafter {sees_frames: true, hands_back: true, fit_by_trigger: true}
  peam_shared: {<<: *crafter, isolated: false}
  peam_cloning: {<<: *crafter, dpo_weight: 0.0}
