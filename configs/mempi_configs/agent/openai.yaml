defaults:
  - /endpoint/openai@_here_
  - _self_

_target_: mempi.agents.react.ReactAgent
template: "Task: {task}\n{hint}\n{observation}" # the first user message
hint_template: "Hint: {hint}\n" # fills {hint} when there is one
prompts: {text: null, web: null, terminal: null, database: null} # each replaces that family's system prompt
temperature: 0.0
max_tokens: 512 # of a reply
max_prompt_chars: 60000 # of observations and actions; the oldest go first
past_action_lists: true # earlier turns keep their admissible actions, so that each prompt extends the last
vision: false # also send the screenshot
deterministic: false # true lets episodes be reused; few servers are
cache: null # a file in which runs share the replies; it needs deterministic
