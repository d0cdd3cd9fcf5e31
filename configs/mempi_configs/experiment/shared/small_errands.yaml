# @package _global_
env: {size: 10}
agent: {cache: outputs/scores.db}
