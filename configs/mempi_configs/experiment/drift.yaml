# @package _global_
# mempi-train experiment=drift: one guide, frozen and consolidating, as things move. Judge by the first attempts.
defaults:
  - /memory/consolidating@memory.frozen
  - override /env: drift
  - _self_

env: {seed: 1} # the settings below were chosen after a run on world 0
distill: {epochs: 12, batch_size: 4}
algo: {steps: 0}
memories: [frozen, consolidating]
compare: {retrying: [retry, frozen, consolidating], attempts: 20, baselines: [frozen], online: [consolidating]}
memory:
  retry: {retry_temperature: 1.0}
  consolidating: {every: 12, epochs: 6, gate_tasks: 4, replay_window: 24}
