# How any environment is run.
workers: 4 # processes, and so episodes at once; 0 plays in the main process, with no time-out
python: null # another interpreter for the workers
timeout: 120 # seconds for a reset or a step, after which the worker is replaced
remember_steps: false # where the suite is deterministic, answer actions that were taken before from memory
weight: 1.0 # its share of Stage 2's tasks, in a mix
collect_source: explore # the default of collect.source
