# @package _global_
# mempi-train experiment=alfworld env.data_dir=…, after examples/alfworld/train_agent.py has made the agent.
defaults:
  - override /env: alfworld

output_dir: outputs/alfworld/run
env: {agent_games: 1000, max_steps: 30, workers: 0}
max_tasks: {train: 200, validation: 70}
agent: # as it was fine-tuned
  model: outputs/alfworld/agent
  mode: write
  template: "Task: {task}\n{hint}{history}{observation}"
  history_steps: 30
  max_prompt_tokens: 1000
  max_action_tokens: 16
  prefix_cache_mib: 2048
  cache: outputs/alfworld/scores.db
collect: {source: explore, tries: 3, temperature: 0.7}
hinter: {skip: "go to|open|close|look|examine|inventory", observations: false} # the agent has seen plans alone
memory:
  retrieval: {method: embedding, k: 1} # better than bm25 on validation
compare: {baselines: [mempi]}
