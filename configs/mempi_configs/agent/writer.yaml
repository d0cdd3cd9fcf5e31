# A local chat model that writes its whole answer, for the reasoning and rubric suites.
defaults:
  - local
  - _self_

model: HuggingFaceTB/SmolLM2-360M-Instruct
mode: write
template: "{hint}{task}\n\n{history}{observation}"
max_prompt_tokens: 3072
max_action_tokens: 256
