# For an agent that runs its own loop.
tasks: ??? # a JSON Lines, JSON or CSV file, or a list in Python as module:name
name: tasks # in the table's title and the run folder's name
concurrency: ${rollout.batch_size} # episodes at once; 0 calls a function in the main thread, with no time-out
timeout: 900 # seconds for an episode, after which it is a fault
deterministic: false # true lets episodes be reused
success_score: null # where a result does not say, a score of at least this is a success; null: 1
token_price: 0.0 # for a million of the tokens that results report
guide_tokens: 2048 # the default of guide.prompt.max_prompt_tokens; a goal is never shortened
