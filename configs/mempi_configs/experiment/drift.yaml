# @package _global_
# mempi-train experiment=drift: a frozen guide and a consolidating one, with equal attempts, as things move.
defaults:
  - override /env: drift

distill: {epochs: 12, batch_size: 4}
algo: {steps: 0}
memories: [mempi_retry, consolidating]
compare: {retrying: [retry, mempi_retry, consolidating], attempts: 6, baselines: [mempi_retry], online: [consolidating]}
memory:
  retry: {retry_temperature: 1.0}
  mempi_retry: {retry_temperature: 1.0}
  consolidating: {gate_tasks: 4}
