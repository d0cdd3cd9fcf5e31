defaults:
  - shared/shell@_here_
  - _self_

_target_: mempi_envs.terminal.chores.Chores
seed: 0 # of the server; the run's own seed leaves it alone
services: 12 # nine tasks each
max_steps: 6
