defaults:
  - /schema/grpo_coupled@_here_
  - shared/stage2
  - _self_

advantage:
  _target_: mempi.objective.advantages.coupled
  scale: false # divide by the group's standard deviation
