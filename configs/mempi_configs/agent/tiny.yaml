defaults:
  - local
  - _self_

model: tiny
