# @package algo
steps: 30
tasks_per_step: 8
group_size: 8
focus: 0.95 # how far to favour tasks that still fail; 0 draws them evenly
temperature: 1.0 # of sampled hints

reward:
  _target_: mempi.objective.rewards.outcome_minus_length
  length_weight: 0.25 # λ; 0 removes the length term
  partial_credit: 1.0 # the share of its score that a failed episode earns
waive_length_on_failure: true # no length term in a group where every branch failed

learning_rate: 3e-4
decision_learning_rate: 2e-3 # of the decision head, where it learns by policy gradient
final_rate_share: 0.3 # both rates fall linearly to this share
detach_decision: true # false lets the decision's gradient into the backbone
kl_weight: 0.002 # towards the guide that Stage 2 started from
entropy_weight: 0.15 # spreads the likeliest tokens of hints that failed, so that others get tried
imitation_weight: 0.1 # adds Stage 1's loss, on as many bank hints as a step has tasks
clip: 0.2
passes: 1 # optimiser steps on each batch
max_grad_norm: 1.0
micro_batch_tokens: 1024

validate_every: 10
save_every: 5
