# @package _global_
defaults:
  - shared/paper
  - override /env: workarena
  - override /agent: openai
  - override /hinter: openai
  - override /distributed: zero2
  - _self_
