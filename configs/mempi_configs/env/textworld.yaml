defaults:
  - shared/hosting@_here_
  - _self_

_target_: mempi_envs.text.textworld.Textworld
seed: 0
games: 100 # 60% train, 15% validation, 25% test
rooms: 3
objects: 6
quest_length: 3
max_steps: 10
cache_dir: outputs/textworld # compiled games
remember_steps: true
workers: ${workers_for:${oc.select:agent.concurrency,0}} # 4, or more for an endpoint if there are cores
