defaults:
  - single
  - _self_

strategy: zero3
num_processes: null
