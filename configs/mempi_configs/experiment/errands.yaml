# @package _global_
# mempi-train experiment=errands: three seeds, with the best Stage 1 that validation finds.
output_dir: outputs/errands/seed${seed}
agent: {cache: outputs/scores.db}
distill: {search: true}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
