# @package _global_
defaults:
  - shared/paper
  - override /env: alfworld
  - override /agent: openai
  - override /agent@eval_agent: openai
  - override /hinter: openai
  - override /algo: paper
  - override /distributed: zero2
  - _self_

env:
  data_dir: ${oc.env:ALFWORLD_DATA,data/alfworld}
