_target_: mempi.agents.local_model.LocalModel
name: HuggingFaceTB/SmolLM2-360M-Instruct
device: auto
dtype: auto
