# Shared by mempi-train and mempi-eval.
seed: 0
output_dir: null # null: outputs/<env>-<a hash of the config>
stage_dir: outputs/stages # work that runs share: banks, Stage 1 guides, screened tasks
mix: {} # more suites beside env, as in +env@mix.web=miniwob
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
  ask_every: null # also ask the memory after every this many steps
  ask_after_error: false # and after an action that went wrong

spending: # at endpoints, over the whole run; either stops it, and it can go on with a higher one
  max_cost: null # in the currency of the endpoints' prices
  max_tokens: null

hydra: # mempi keeps its own run folder and log
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs/sweeps
    subdir: .
