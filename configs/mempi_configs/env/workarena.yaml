defaults:
  - shared/web@_here_
  - _self_

_target_: mempi_envs.web.workarena.Workarena
tasks: [] # empty: all the atomic tasks
seeds: 20 # of each: 60% train, 15% validation, 25% test
reset_command: null # rarely needed, as each task makes and removes its own user and records
max_steps: 15
workers: 2
timeout: 600
