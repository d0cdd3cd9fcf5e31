defaults:
  - shared/web@_here_
  - _self_

_target_: mempi_envs.web.webarena.Webarena
split_by: task # or template, which keeps near-duplicates in one split
sites: [] # keep only the tasks on these; empty keeps all
judge: null # grades the fuzzy-match tasks: +endpoint@env.judge=openai
judged_tasks: true # false leaves those tasks out
reset_command: null # restores the sites; it runs before an episode whenever the one before it acted
allow_shared_state: false # run without a reset
max_steps: 30
workers: 1
timeout: 900 # a reset of the sites counts towards it
