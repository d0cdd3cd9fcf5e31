# @package _global_
defaults:
  - shared/paper
  - override /env: alfworld
  - override /agent: openai
  - override /agent@eval_agent: openai
  - override /hinter: openai
  - override /algo: paper
  - override /distributed: single
  - _self_

# The same guide on one GPU of 40 GB or more, with fewer tasks and baselines.
env:
  data_dir: ${oc.env:ALFWORLD_DATA,data/alfworld}
memories: [none, retrieval, memrl, distilled, mempi]
max_tasks: {train: 600, validation: 64}
guide:
  prompt:
    max_prompt_tokens: ${if_equal:${guide.prompt.screenshot},true,3072,1024}
  lora: {rank: 16, alpha: 32}
algo: {tasks_per_step: 8, micro_batch_tokens: 4096}
