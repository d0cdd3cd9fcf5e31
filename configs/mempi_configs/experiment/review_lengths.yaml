# @package _global_
# mempi-train experiment=review_lengths env.data_dir=… bank=examples/reviews/hints.csv agent.base_url=… agent.model=…
defaults:
  - override /env: review_lengths
  - override /agent: openai

agent:
  template: "{task} {observation}\n{hint}"
  hint_template: "{hint}"
  temperature: 0.7
