# @package _global_
# The search and self-imitation alone: no hint has an advantage.
algo:
  advantage: {_target_: mempi.objective.advantages.decision_only}
