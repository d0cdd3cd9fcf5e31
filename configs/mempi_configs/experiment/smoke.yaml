# @package _global_
# Every stage with random tiny models and no download. It checks a set-up; its scores mean nothing.
defaults:
  - override /agent: tiny
  - override /guide: tiny

max_tasks: {train: 4, validation: 2, test: 4}
rollout: {max_steps: 3}
collect: {source: auto, tries: 4, temperature: 1000}
distill: {epochs: 2, batch_size: 2}
algo: {steps: 2, tasks_per_step: 2, group_size: 3, validate_every: 2}
