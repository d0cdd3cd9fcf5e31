# @package _global_
env: {size: 10, places: 2}
agent: {cache: outputs/scores.db}
