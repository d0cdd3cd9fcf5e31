defaults:
  - single
  - _self_

strategy: ddp
num_processes: null
