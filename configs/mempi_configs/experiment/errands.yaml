# @package _global_
# mempi-train experiment=errands: the quickstart, with three seeds.
output_dir: outputs/errands/seed${seed}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
  callbacks:
    merge: {_target_: mempi_eval.sweeps.MergeSweep, folder: outputs/errands}
