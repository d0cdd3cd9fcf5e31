# @package _global_
# mempi-train experiment=miniwob: five MiniWoB pages that the agent solves sometimes, chosen on training tasks.
defaults:
  - shared/public
  - override /env: miniwob

output_dir: outputs/miniwob/seed${seed}
env:
  tasks: [click-button, click-dialog-2, click-tab, click-option, choose-list]
  seeds: 48
  max_steps: 3
  workers: 1
max_tasks: {train: 90, validation: 30}
agent: {ranking_heat: 1.0}
guide:
  prompt: {template: "Task: {task}\nHint:\n"}
distill: {epochs: 6}
algo: {steps: 8}
