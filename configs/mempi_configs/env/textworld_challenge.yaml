defaults:
  - shared/hosting@_here_
  - _self_

_target_: mempi_envs.text.challenges.Challenge
challenge: treasure_hunter # or coin_collector
levels: [1, 4, 7] # up to 30, or 300 for coin_collector
games: 20 # of each level: 60% train, 15% validation, 25% test
max_steps: 10
seed: 0
cache_dir: outputs/textworld # compiled games
remember_steps: true
workers: ${workers_for:${oc.select:agent.concurrency,0}} # 4, or more for an endpoint if there are cores
