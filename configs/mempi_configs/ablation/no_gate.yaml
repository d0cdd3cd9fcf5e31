# @package _global_
algo:
  advantage: {gate: false}
