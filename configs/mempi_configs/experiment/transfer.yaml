# @package _global_
# mempi-eval experiment=transfer, after experiment=ablations: its guides, used with an agent that they never met.
defaults:
  - shared/small_errands

run: outputs/ablations/full-seed${seed}
output_dir: outputs/transfer/seed${seed}
agent: {model: google/flan-t5-large}
memories: [none, distilled, mempi]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
