# @package _global_
# mempi-train experiment=compose: retrieval beside weights, against n and k.
defaults:
  - override /env: compose

output_dir: outputs/compose/k${env.concepts}-n${env.seen}-seed${seed}
distill: {epochs: 10, batch_size: 4}
algo: {steps: 0}
memories: [none, retrieval, distilled]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      env.concepts: 12,16
      env.seen: 12,24,36
