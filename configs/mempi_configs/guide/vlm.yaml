defaults:
  - smollm2
  - _self_

model: HuggingFaceTB/SmolVLM-256M-Instruct
prompt:
  screenshot: true
  max_prompt_tokens: 640 # the screenshot takes 67
