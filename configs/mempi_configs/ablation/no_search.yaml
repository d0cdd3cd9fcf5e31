# @package _global_
# The policy gradient alone: no search where a group fails, and no self-imitation.
algo: {search: false, self_imitation_weight: 0.0}
