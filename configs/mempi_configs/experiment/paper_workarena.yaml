# @package _global_
defaults:
  - shared/paper
  - override /env: workarena
  - override /agent: openai
  - override /agent@eval_agent: openai
  - override /hinter: openai
  - override /algo: paper
  - override /distributed: zero2
  - _self_
