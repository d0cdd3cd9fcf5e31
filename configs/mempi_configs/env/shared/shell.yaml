defaults:
  - hosting@_here_
  - /sandbox@sandbox: bubblewrap
  - _self_

screen: true # leave out tasks that their own solution fails, or that doing nothing passes
