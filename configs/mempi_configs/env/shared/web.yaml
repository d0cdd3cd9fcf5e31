defaults:
  - hosting@_here_
  - _self_

max_tokens: 4000 # of the accessibility tree
screenshot: ${oc.select:guide.prompt.screenshot,true} # in training, only for a guide that sees one
settle_seconds: 1.5 # from an action to its observation
browser: null # null: the first Chromium or Chrome on PATH
