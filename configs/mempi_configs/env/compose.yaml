defaults:
  - shared/hosting@_here_
  - _self_

_target_: mempi_envs.text.compose.Compose
concepts: 12 # k
seen: 24 # n: the combinations that are trained on
facts: 2 # m: the concepts in one task
values: 3 # that a concept may have
rule: parts # the answer lists the values; modular: it is their product plus one, modulo `values`
asked: 24 # unseen combinations in the test split, beside half as many seen ones
seed: 0
workers: 0
collect_source: reference
