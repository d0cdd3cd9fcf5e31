# @package _global_
env:
  _target_: mempi_envs.text.alfworld.Alfworld
  data_dir: ??? # holds json_2.1.1/, or is that folder
  max_steps: 50

collect:
  source: reference # small agents do not win these games by exploring

rollout:
  batch_size: 8 # each environment loads its own copy of the planner
