defaults:
  - shared/hosting@_here_
  - _self_

_target_: mempi_envs.text.alfworld.Alfworld
data_dir: ??? # holds json_2.1.1/, or is that folder
max_steps: 50
agent_games: 0 # training games that are left out, because the agent was fine-tuned on them
cache_dir: outputs/textworld # the planner's translation of each game
collect_source: reference # small agents do not win these games by exploring
remember_steps: true
workers: ${workers_for:${oc.select:agent.concurrency,0}} # 4, or more for an endpoint if there are cores
