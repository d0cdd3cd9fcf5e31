defaults:
  - shared/reasoning@_here_
  - _self_

_target_: mempi_envs.reasoning.hotpotqa.HotpotQa
passages: all # the ten of the distractor setting; or supporting, or none
