# @package _global_
# The decision head alone: the hints stay Stage 1's, and the head is fitted to where they help.
algo:
  learning_rate: 0.0
  kl_weight: 0.0
  entropy_weight: 0.0
  imitation_weight: 0.0
