model: HuggingFaceTB/SmolLM2-135M-Instruct # any causal model
checkpoint: null # a guide folder to start Stage 2 from; it brings its own model, prompt and adapters
device: auto # cuda, mps or cpu
dtype: auto # bfloat16 on a GPU that has it, else float32
prompt:
  template: "Task: {task}\n{observation}\nHint:\n"
  chat: false # wrap the prompt in the model's chat template
  max_prompt_tokens: ${oc.select:env.guide_tokens,512}
  max_hint_tokens: 32
  screenshot: false # the model is a vision-language model, and sees one
  screenshot_pixels: 512 # on its longer side
lora:
  enabled: true # false trains every weight, and wants far lower learning rates
  rank: 16
  alpha: 32
  modules: [] # empty: every linear layer but the output
