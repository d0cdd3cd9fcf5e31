# @package _global_
# mempi-train experiment=paramagent env.data_dir=… agent.base_url=… agent.model=… hinter.model.base_url=… hinter.model.model=…
# ParamAgent and its controls on GSM8K or MATH, or with env=humaneval. Its module learns from the hinter, which may be smaller than the agent.
defaults:
  - override /env: math
  - override /agent: openai
  - override /hinter: openai

output_dir: outputs/paramagent/run
max_tasks: {train: 96, validation: 1, test: 40}
agent: {max_tokens: 256}
collect: {source: reference}
hinter: {modes: [single], max_tokens: 64}
distill: {enabled: false}
algo: {steps: 0}
memories: [none, retry, reflexion, paramagent]
compare: {attempts: 3}
memory: # nothing is searched, and all retry at one temperature
  retry: {retry_temperature: 0.7}
  reflexion: {window: 3, retry_temperature: 0.7}
  paramagent: {window: 3, retry_temperature: 0.7}
  parammem: {teaching_rounds: 0, diversity_tasks: 0, max_tokens: 48}
