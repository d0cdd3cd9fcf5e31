defaults:
  - shared/hosting@_here_
  - _self_

_target_: ??? # a class with mempi's Suite interface, or a Rollout; add its options with +env.name=value
