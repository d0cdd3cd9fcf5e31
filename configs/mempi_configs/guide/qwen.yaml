# The paper's model, for a GPU.
defaults:
  - smollm2
  - _self_

model: Qwen/Qwen2.5-7B-Instruct
prompt:
  chat: true
  max_prompt_tokens: 4096
  max_hint_tokens: 96
