# @package _global_
memories: [all] # a slower environment would not get through them in a minute
