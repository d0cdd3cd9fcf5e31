defaults:
  - shared/hosting@_here_
  - _self_

_target_: mempi_envs.openenv_server.OpenEnvSuite
url: ??? # of a running server
options: {} # for its reset, beside the seed
action_field: null # what the agent writes; null: the only required field, or else a JSON object
text_field: null # of the observation, as a dotted path; null: all its other fields
goal_field: null # null: the first observation
actions_field: null # a list of the admissible actions
success_field: null # a flag in the last observation
success_reward: null # without that flag, a total reward of at least this is a success; null: a last reward of 1
tasks: 100 # seeds to use as tasks
max_steps: 50
deterministic: false # true lets episodes be reused
allow_unseeded: false # play a server that starts the same seed in different ways
workers: 1 # each holds a session, and a server takes one unless its max_concurrent_envs says more
