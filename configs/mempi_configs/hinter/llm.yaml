defaults:
  - shared/reflecting@_here_
  - _self_

model:
  _target_: mempi.agents.local_model.LocalModel
  name: HuggingFaceTB/SmolLM2-360M-Instruct # runs anywhere; good hints need a far stronger model
  device: auto
  dtype: auto
