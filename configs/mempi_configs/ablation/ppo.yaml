# @package _global_
# As many episodes a step as experiment=ablations gives GRPO.
defaults:
  - override /schema@algo: ppo

algo: {tasks_per_step: 24, group_size: 2}
