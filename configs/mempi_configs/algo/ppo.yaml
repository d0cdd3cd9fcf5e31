defaults:
  - /schema/ppo@_here_
  - shared/stage2
  - _self_

tasks_per_step: 20
group_size: 1
entropy_weight: 0.1
waive_length_on_failure: false # the critic must see the same reward for the same outcome

advantage:
  _target_: mempi.objective.advantages.gae
  trace_decay: 0.95
gate: true # train content only where the critic expects speaking to pay
decision_floor: 0.1 # each decision is tried at least this often

fit_window: 10 # steps whose episodes the critic is fitted to
fit_penalty: 1000.0 # on the squares of its weights
