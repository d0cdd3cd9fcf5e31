# @package _global_
# mempi-train experiment=corruption: a small errands world, with more and more wrong hints in the bank.
output_dir: outputs/corruption/${corrupt_bank}-seed${seed}
env: {size: 10}
collect: {source: reference}
distill: {epochs: 10}
algo: {steps: 12, validate_every: 6}
memories: [none, retrieval, distilled, mempi]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      corrupt_bank: 0.0,0.1,0.3
