format: 1
env:
  workers: 0
  python: null
  timeout: 120
  weight: 1.0
  collect_source: explore
  _target_: mempi_envs.text.errands.Errands
  seed: 0
  size: 20
  places: 4
  depth: 2
mix: {}
agent:
  _target_: mempi.agents.local.LocalAgent
  model: tiny
  mode: rank
  template: '{hint}Task: {task}

    {history}{observation}

    Next action:'
  hint_template: 'Hint: {hint}

    '
  ranking_heat: 5.0
  history_steps: 4
  max_prompt_tokens: 512
  max_action_tokens: 24
  batch_tokens: 1024
  device: auto
  dtype: auto
  cache: null
memory:
  none:
    _target_: mempi.memory.none.NoMemory
  retrieval:
    _target_: mempi.memory.retrieval.Retrieval
    method: bm25
    k:
    - 1
    - 2
    - 4
    embedding_model: sentence-transformers/all-MiniLM-L6-v2
  distilled:
    _target_: mempi.memory.guided.GuideMemory
    path: null
    stage: distilled
    always_speak: true
    device: auto
    dtype: auto
  mempi:
    _target_: mempi.memory.guided.GuideMemory
    path: null
    stage: guide
    always_speak: false
    device: auto
    dtype: auto
  mempi_forced:
    _target_: mempi.memory.guided.GuideMemory
    path: null
    stage: guide
    always_speak: true
    device: auto
    dtype: auto
memories:
- none
- retrieval
- distilled
- mempi_forced
- mempi
split: test
bank: null
tokenizer: tiny
rollout:
  batch_size: 32
  max_steps: 3
  retries: 2
  max_fault_share: 0.2
  ask_every: null
  ask_after_error: false
max_tasks:
  train: 4
  validation: 2
  test: 4
spending:
  max_cost: null
  max_tokens: null
seed: 0
output_dir: run
stage_dir: outputs/stages
hinter:
  _target_: mempi.bank.quoting.QuotingHinter
  max_steps: 4
  partial: false
guide:
  model: tiny
  checkpoint: null
  device: auto
  dtype: auto
  prompt:
    template: 'Task: {task}

      {observation}

      Hint:

      '
    chat: false
    max_prompt_tokens: 1024
    max_hint_tokens: 32
    screenshot: false
    screenshot_pixels: 512
  lora:
    enabled: true
    rank: 2
    alpha: 32.0
    modules: []
distill:
  enabled: true
  epochs: 2.0
  learning_rate: 0.0015
  batch_size: 2
algo:
  steps: 2
  tasks_per_step: 2
  group_size: 3
  focus: 0.95
  temperature: 1.0
  reward:
    _target_: mempi.objective.rewards.outcome_minus_length
    length_weight: 0.25
    partial_credit: 1.0
  advantage:
    _target_: mempi.objective.advantages.decoupled
    gate: true
    scale: false
  waive_length_on_failure: true
  learning_rate: 0.0003
  decision_learning_rate: 0.002
  final_rate_share: 0.3
  detach_decision: true
  kl_weight: 0.002
  entropy_weight: 0.15
  imitation_weight: 0.1
  clip: 0.2
  passes: 1
  max_grad_norm: 1.0
  micro_batch_tokens: 1024
  validate_every: 2
  save_every: 5
  fit_window: 10
  fit_penalty: 10.0
  decision: fit
collect:
  source: auto
  tries: 4
  temperature: 1000.0
  success_reward: 1.0
  unlabelled: success
logs: null
eval_agent: null
stop_after: null
