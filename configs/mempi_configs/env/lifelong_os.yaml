defaults:
  - shared/shell@_here_
  - _self_

_target_: mempi_envs.terminal.lifelong.LifelongOs
data_dir: ??? # a folder of task files, or one file
max_steps: 5
