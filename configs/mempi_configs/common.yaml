# Shared by mempi-train and mempi-eval.
seed: 0
output_dir: null # null: outputs/<env>-<a hash of the config>
split: test # where the memories are compared: train, validation, test or all
bank: null # a file of hints, used instead of a collected bank

max_tasks: # play a fixed sample of each split
  train: null
  validation: null
  test: null

rollout:
  batch_size: 32 # episodes in play at once
  max_steps: null # a step limit on top of the environment's own
  retries: 2 # of an episode that ends in a fault
  max_fault_share: 0.2 # more faults than this stop the run

collect:
  source: explore # or reference: the tasks' own solutions
  tries: 8 # the first is the agent's best guess; a solved task gets no more
  temperature: 5.0 # of the later tries; about 1 suits an agent that writes its actions

hydra: # mempi keeps its own run folder and log
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs/sweeps
    subdir: .
