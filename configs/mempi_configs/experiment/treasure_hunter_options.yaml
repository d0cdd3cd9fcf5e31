# @package _global_
# mempi-train experiment=treasure_hunter_options: the bare agent, with the prompt that serves it best without hints.
defaults:
  - treasure_hunter
  - _self_

output_dir: outputs/treasure_hunter/options
agent:
  template: "{hint}Task: {task}\nOptions: {actions}\nDone so far: {done}.\nNext action:"
  length_penalty: 0.0
distill: {enabled: false}
algo: {steps: 0}
memories: [none]
