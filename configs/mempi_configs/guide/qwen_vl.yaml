# For a GPU. Its processor also needs torchvision.
defaults:
  - vlm
  - _self_

model: Qwen/Qwen2.5-VL-7B-Instruct
prompt:
  screenshot_pixels: 1280 # about 1,200 tokens
  max_prompt_tokens: 6144
  max_hint_tokens: 96
