# @package _global_
defaults:
  - override /algo: paper
