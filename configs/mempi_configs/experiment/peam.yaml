# @package _global_
# mempi-train experiment=peam: three houses in sequence, each with its own conventions. No guide is trained.
defaults:
  - /env@mix.blue: errands
  - /env@mix.green: errands
  - /memory/peam@memory.peam_shared
  - /memory/peam@memory.peam_cloning
  - _self_

env: {size: 6, house: red}
mix:
  blue: {size: 6, house: blue, seed: 1}
  green: {size: 6, house: green, seed: 2}
collect: {source: reference}
distill: {enabled: false}
algo: {steps: 0}
memories: [none, retrieval, peam_shared, peam_cloning, peam]
compare: {baselines: [peam]}
memory:
  peam_shared: {isolated: false}
  peam_cloning: {dpo_weight: 0.0}
