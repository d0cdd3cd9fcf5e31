# @package _global_
# mempi-train experiment=treasure_hunter: TextWorld's challenge, with quests of one to four steps.
defaults:
  - shared/public
  - override /env: textworld_challenge

output_dir: outputs/treasure_hunter/seed${seed}
env: {levels: [2, 4, 6, 8], games: 48, max_steps: 5, workers: 1}
collect: {source: reference}
guide:
  prompt: {template: "Task: {task}\nHint:\n"}
distill: {epochs: 3}
algo: {steps: 10, group_size: 5, validate_every: 5}
