defaults:
  - shared/hosting@_here_
  - _self_

_target_: mempi_envs.crafter.suite.Crafter
achievements: [] # by Crafter's names, such as make_wood_pickaxe; empty: all but eat_plant
worlds: 20 # 60% train, 15% validation, 25% test
size: 64 # of a world's side, in cells
max_steps: 16 # skills
max_failures: 3 # failed skills that lose an episode
screen: true # leave out the tasks that the reference does not solve
collect_source: reference
workers: 0 # each worker would generate every world again
