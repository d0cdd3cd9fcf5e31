# @package _global_
# mempi-train experiment=errands_arms: other forms of Stage 2, from the Stage 1 guides of experiment=errands.
output_dir: outputs/errands_arms/${hydra:runtime.choices.ablation}-seed${seed}
agent: {cache: outputs/scores.db}
distill: {search: true}
memories: [none, mempi]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ablation: no_search,no_gradient,frozen_hints,paper,coupled,no_gate,ppo
      seed: 0,1,2
