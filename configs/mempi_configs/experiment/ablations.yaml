# @package _global_
# mempi-train experiment=ablations: the paper's ablations, and PPO, on a small errands world.
defaults:
  - shared/small_errands

output_dir: outputs/ablations/${hydra:runtime.choices.ablation}-seed${seed}
collect: {tries: 6}
guide:
  prompt: {max_hint_tokens: 20}
distill: {epochs: 10}
algo: {steps: 12, group_size: 6, validate_every: 6}
memories: [none, distilled, mempi]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ablation: full,no_stage1,single_stage,coupled,no_gate,no_length,policy_decision,ppo
      seed: 0,1,2
