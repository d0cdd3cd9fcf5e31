defaults:
  - /schema/grpo@_here_
  - shared/stage2
  - _self_

advantage:
  _target_: mempi.objective.advantages.decoupled
  gate: true # train content only where speaking paid
  scale: false # divide by the group's standard deviation

abstain_every: 1 # above 1: play a task's abstain branch once in this many visits, and use its running mean
decision: fit # or policy: the paper's policy gradient
fit_window: 10 # steps whose groups the decision head is fitted to
fit_penalty: 10.0 # on the squares of its weights
