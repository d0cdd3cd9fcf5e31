defaults:
  - shared/reflecting@_here_
  - /endpoint@model: openai
  - _self_

max_tokens: 256
