defaults:
  - shared/web@_here_
  - _self_

_target_: mempi_envs.web.webarena.Webarena
split_by: task # or template, which keeps near-duplicates in one split
sites: [] # keep only the tasks on these; empty keeps all
judge: null # grades the fuzzy-match tasks: +endpoint@env.judge=openai
judged_tasks: true # false leaves those tasks out
replicas: null # deployments of the sites, each playing one episode at a time: a list, or a file that holds one
reset_command: null # restores the sites after an episode that acted; with replicas, $MEMPI_SITES of $MEMPI_REPLICA
allow_shared_state: false # run without a reset
max_steps: 30
workers: 1 # with replicas, each has one
timeout: 900 # also for a reset of the sites
