# @package memory.parammem_prefix
defaults:
  - parammem@_here_
  - _self_

adapter: prefix
learning_rate: 3e-3
teaching_rounds: 0
