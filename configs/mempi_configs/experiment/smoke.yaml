# @package _global_
# Every stage with random tiny models and no download. It checks a set-up; its scores mean nothing.
defaults:
  - override /agent: tiny
  - override /guide: tiny

# A slower environment would not get through all the memories in a minute.
memories: ${if_equal:${env._target_},mempi_envs.text.errands.Errands,[all],[none,retrieval,distilled,mempi_forced,mempi]}
max_tasks: {train: 4, validation: 2, test: 4}
rollout: {max_steps: 3}
collect: {source: auto, tries: 4, temperature: 1000}
distill: {epochs: 2, batch_size: 2}
algo: {steps: 2, tasks_per_step: 2, group_size: 3, validate_every: 2}
compare: {attempts: 2}
memory_models: {embedding: tiny}
memory:
  prompted: {max_tokens: 8}
  memrl: {max_tokens: 8}
  reflexion: {max_tokens: 8}
  memory_r1: {steps: 1, tasks_per_step: 2, group_size: 2}
  parammem: {epochs: 1, teaching_rounds: 1, teaching_samples: 1, diversity_tasks: 2, max_tokens: 8}
  parammem_prefix: {epochs: 1, diversity_tasks: 0, max_tokens: 8}
  memory_tool: {max_tokens: 8}
  self_critique: {max_tokens: 8}
  gepa: {max_tokens: 8, max_trace_chars: 100}
  peam: {epochs: 1, rank: 4}
