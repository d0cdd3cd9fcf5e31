# @package _global_
distill: {enabled: false}
algo: {imitation_weight: 0.0, hindsight: false}
