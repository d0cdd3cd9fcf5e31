defaults:
  - /endpoint/openai@_here_
