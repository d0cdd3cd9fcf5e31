defaults:
  - shared/reasoning@_here_
  - _self_

_target_: mempi_envs.writing.review_lengths.ReviewLengths
pass_score: 0.8 # the score that counts as a success: within a quarter of the wanted length
