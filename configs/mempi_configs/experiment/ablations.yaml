# @package _global_
# mempi-train experiment=ablations: the paper's ablations, and PPO, on a small errands world.
defaults:
  - shared/small_errands

output_dir: outputs/ablations/${hydra:runtime.choices.ablation}-seed${seed}
collect: {tries: 3}
guide:
  prompt: {max_hint_tokens: 18}
distill: {epochs: 8}
algo: {steps: 12, validate_every: 6}
memories: [none, distilled, mempi]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ablation: full,no_hindsight,no_gradient,on_policy,no_stage1,single_stage,coupled,no_gate,no_length,ppo
      seed: 0,1,2
