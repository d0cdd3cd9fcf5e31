# @package _global_
defaults:
  - override /schema@algo: paper
