defaults:
  - shared/own_loop@_here_
  - _self_

_target_: mempi.rollout.own_loop.function.FunctionRollout
run: ??? # module:function, which takes (task, hint)
