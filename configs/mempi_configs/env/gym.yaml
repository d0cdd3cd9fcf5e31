defaults:
  - shared/hosting@_here_
  - _self_

_target_: mempi_envs.external.GymSuite
id: ??? # module:Class, module:Registered-v0, or gem:game:Sudoku-v0-easy
options: {} # for its constructor
tasks: 100 # seeds to use as tasks, unless it has task_ids
max_steps: 50 # in case it has no limit of its own
deterministic: false # true lets episodes be reused
success_reward: null # where info does not say, a total reward of at least this is a success; null: a last reward of 1
