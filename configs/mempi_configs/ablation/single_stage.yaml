# @package _global_
# Imitation and reinforcement at once.
distill: {enabled: false}
algo: {imitation_weight: 1.0}
