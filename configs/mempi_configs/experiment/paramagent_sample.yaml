# @package _global_
# mempi-train experiment=paramagent_sample env=math env.data_dir=…: a few problems, to show that it runs.
defaults:
  - override /agent: writer

agent: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_action_tokens: 96}
max_tasks: {train: 6, validation: 1, test: 4}
collect: {source: reference}
distill: {enabled: false}
algo: {steps: 0}
memories: [paramagent]
compare: {attempts: 2}
memory:
  retry: {retry_temperature: 0.7}
  reflexion: {max_tokens: 32}
  paramagent: {window: 1, retry_temperature: 0.0}
  parammem: {epochs: 2, teaching_rounds: 0, diversity_tasks: 0}
