# @package _global_
algo:
  reward: {length_weight: 0.0}
