# Shared by mempi-train and mempi-eval.
seed: 0
output_dir: null # null: outputs/<env>-<a hash of the config>
stage_dir: outputs/stages # work that runs share: banks, Stage 1 guides, screened tasks
mix: {} # more suites beside env, as in +env@mix.web=miniwob
split: test # where the memories are compared: train, validation, test or all
bank: null # a file of hints, used instead of a collected bank
corrupt_bank: 0.0 # the share of its hints to swap for wrong ones

llm: null # writes the memories' reflections: llm=local or llm=openai; null: the agent's own model

memory_models:
  # For baselines that train a model: the one that the guide is built on.
  small: ${oc.select:guide.model,${base_model_of:${oc.select:run,null},HuggingFaceTB/SmolLM2-135M-Instruct}}
  embedding: sentence-transformers/all-MiniLM-L6-v2

compare:
  baselines: [none, retry] # a memory is measured against the first of these that has as many attempts
  retrying: [retry, reflexion, paramagent, paramagent_plus, mempi_retry] # the others get one attempt
  attempts: 5
  max_tokens: null # no attempt begins once the agent has spent this many on the task
  confidence: 0.65 # where the environment gives no signal, attempts end at this much agreement
  oracle: false # let hidden checks decide when to retry; the report says so
  online: [] # memories that go on learning from the tasks that they are tested on, or [all]; the others are frozen
  online_batch: 8 # tasks played between two lessons
  order: given # of the tasks; interleaved: the kinds take turns; blocks: one kind after another
  probe_tasks: 0 # after each block, play this many validation tasks of each kind, to measure forgetting
  samples: 1 # more gives pass@k, from this many further plays of each task
  sample_temperature: 0.8
  fitted: null # an earlier comparison's folder, whose memories are loaded instead of fitted

max_tasks: # play a fixed sample of each split
  train: null
  validation: null
  test: null

rollout:
  batch_size: 32 # episodes in play at once
  max_steps: null # a step limit on top of the environment's own
  retries: 2 # of an episode that ends in a fault
  max_fault_share: 0.2 # more faults than this stop the run
  ask_every: null # also ask the memory after every this many steps
  ask_after_error: false # and after an action that went wrong

spending: # at endpoints, over the whole run; either stops it, and it can go on with a higher one
  max_cost: null # in the currency of the endpoints' prices
  max_tokens: null

hydra: # mempi keeps its own run folder and log
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs/sweeps
    subdir: .
