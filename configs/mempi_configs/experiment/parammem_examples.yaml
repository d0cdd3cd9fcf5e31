# @package _global_
# mempi-eval experiment=parammem_examples run=<the quickstart's folder>: ParamMem's gain against its examples.
run: ???
output_dir: outputs/parammem_examples/${memory.parammem.examples}-seed${seed}
memories: [none, parammem]
memory:
  parammem: {teaching_rounds: 0, diversity_tasks: 0}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      memory.parammem.examples: 16,64,128
