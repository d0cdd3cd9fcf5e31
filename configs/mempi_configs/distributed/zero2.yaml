defaults:
  - single
  - _self_

strategy: zero2
num_processes: null
