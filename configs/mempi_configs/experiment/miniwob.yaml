# @package _global_
# mempi-train experiment=miniwob: five MiniWoB pages that the agent solves sometimes, chosen on training tasks.
defaults:
  - override /env: miniwob

output_dir: outputs/miniwob/seed${seed}
env:
  tasks: [click-button, click-link, click-widget, click-dialog-2, click-tab]
  seeds: 64
  max_steps: 3
  workers: 1
agent: {length_penalty: 1.0, ranking_heat: 1.0}
memory:
  retrieval: {method: [bm25, embedding], k: [1, 2]}
