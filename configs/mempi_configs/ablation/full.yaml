# @package _global_
# Nothing is taken away.
{}
