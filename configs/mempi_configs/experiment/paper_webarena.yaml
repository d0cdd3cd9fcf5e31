# @package _global_
defaults:
  - shared/paper
  - override /env: webarena
  - override /agent: openai
  - override /agent@eval_agent: openai
  - override /hinter: openai
  - override /algo: paper
  - override /distributed: zero2
  - _self_

env:
  python: ${oc.env:WEBARENA_PYTHON,.venv-webarena/bin/python}
  replicas: ${oc.env:WEBARENA_REPLICAS,null}
  reset_command: ${oc.env:WEBARENA_RESET_COMMAND,null}
  judge: {_target_: mempi.llm.endpoint.Endpoint, base_url: "${agent.base_url}", model: "${agent.model}"}
distributed: {players: 1} # one rank hands out the sites
