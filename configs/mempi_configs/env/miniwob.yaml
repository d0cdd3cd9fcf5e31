defaults:
  - shared/web@_here_
  - _self_

_target_: mempi_envs.web.miniwob.Miniwob
# Tasks that can be solved with the listed candidate actions. An empty list takes all of MiniWoB.
tasks: [click-button, click-link, click-dialog, click-tab, click-option, click-checkboxes, enter-text, focus-text]
seeds: 20 # of each: 60% train, 15% validation, 25% test
max_steps: 5
max_tokens: 400
settle_seconds: 0.0 # animated tasks want 0.5
workers: 2
remember_steps: true
