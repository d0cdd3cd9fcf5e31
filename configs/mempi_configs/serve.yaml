defaults:
  - serve_schema
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

checkpoint: ??? # a guide's folder, or a checkpoint
device: auto
dtype: auto
host: 127.0.0.1 # any other needs a key
port: 8400
api_key_env: MEMPI_API_KEY # if this variable is set, clients must send its value as their API key
max_request_mib: 16
max_batch: 256 # inputs in one request

proxy:
  upstream: null # your agent's endpoint, such as http://localhost:8000/v1; null: no proxy
  upstream_key_env: null # the variable with its key; null: the client's own key is passed on, unless it is mempi's
  task_pattern: '(?s)\A(?:.*?\bTask:)?\s*(?P<task>[^\n]+)\s*(?P<observation>.*)' # in the first user message
  template: "Hint: {hint}\n\n{message}" # takes that message's place
  guide_timeout: 30 # seconds, after which the request goes on without a hint
  upstream_timeout: 600

hydra:
  output_subdir: null
  run:
    dir: .
  help:
    app_name: mempi-serve
    header: "mempi-serve: serve a guide over HTTP.\n"
