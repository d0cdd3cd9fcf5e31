# @package _global_
# mempi-train experiment=treasure_hunter_plans: the control for Stage 2, which is Stage 1 on the plan hints alone.
defaults:
  - treasure_hunter
  - _self_

output_dir: outputs/treasure_hunter/plans
hinter: {observations: false}
algo: {steps: 0}
memories: [distilled]
