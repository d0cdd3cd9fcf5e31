defaults:
  - hosting@_here_
  - /sandbox@sandbox: bubblewrap
  - _self_

screen: true # leave out tasks that their own solution fails, or that doing nothing passes
workers: ${workers_for:${oc.select:agent.concurrency,0}} # 4, or more for an endpoint if there are cores
