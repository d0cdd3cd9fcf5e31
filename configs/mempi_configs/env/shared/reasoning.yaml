defaults:
  - hosting@_here_
  - _self_

data_dir: ??? # a folder of the benchmark's files, or one file
workers: 0
guide_tokens: 2048 # the default of guide.prompt.max_prompt_tokens; a problem is never shortened
