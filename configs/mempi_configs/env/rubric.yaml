defaults:
  - shared/hosting@_here_
  - _self_

_target_: mempi_envs.writing.rubric.Rubric
data_dir: null # a table with the columns task, prompt and rubric, or a folder of them; null: the built-in tasks
judge: null # grades rubrics in prose: +endpoint@env.judge=openai
pass_score: 0.75 # the score that counts as a success
workers: 0 # with workers, a judge is faster and outside the spending cap
