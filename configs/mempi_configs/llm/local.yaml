_target_: mempi.llm.local_model.LocalModel
name: HuggingFaceTB/SmolLM2-360M-Instruct
device: auto
dtype: auto
thinking_tokens: 8192 # more for a reply, if the model thinks first
chat_template_kwargs: {} # such as {enable_thinking: false}
