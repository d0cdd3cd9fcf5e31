# @package _global_
defaults:
  - shared/paper
  - /env@mix.db: lifelong_db
  - override /env: lifelong_os
  - override /agent: openai
  - override /agent@eval_agent: openai
  - override /hinter: openai
  - override /algo: paper
  - override /distributed: zero2
  - _self_

env:
  data_dir: ${oc.env:LIFELONG_DATA,data/lifelongagentbench}
mix:
  db:
    data_dir: ${env.data_dir}
