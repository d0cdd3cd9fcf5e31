# @package _global_
# mempi-eval experiment=lesson_files
defaults:
  - override /env: rubric
  - override /agent: writer

agent: {max_action_tokens: 72, template: "{task} {observation}\n{hint}", hint_template: "{hint}"}
memories: [none, self_critique, memory_tool]
compare: {online: [memory_tool], online_batch: 1, order: interleaved}
memory:
  memory_tool: {from_bank: false, max_tokens: 48}
  self_critique: {max_tokens: 48}
