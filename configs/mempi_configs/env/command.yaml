defaults:
  - shared/own_loop@_here_
  - _self_

_target_: mempi.rollout.own_loop.command.CommandRollout
command: ??? # reads a JSON request on standard input, and prints a JSON result
