defaults:
  - shared/reflecting@_here_
  - _self_

model:
  _target_: mempi.llm.local_model.LocalModel
  name: HuggingFaceTB/SmolLM2-360M-Instruct # runs anywhere; good hints need a far stronger model
  device: auto
  dtype: auto
  thinking_tokens: 8192 # more for a reply, if the model thinks first
  chat_template_kwargs: {} # such as {enable_thinking: false}
