format: 1
env:
  tasks: door_agent:TASKS
  name: tasks
  concurrency: 32
  timeout: 900
  deterministic: false
  success_score: null
  token_price: 0.0
  guide_tokens: 2048
  _target_: mempi.rollout.own_loop.function.FunctionRollout
  run: door_agent:run
mix: {}
agent: {}
memory:
  none:
    _target_: mempi.memory.none.NoMemory
  prompted:
    _target_: mempi.memory.controls.Prompted
    llm:
      _target_: mempi.agents.local_model.LocalModel
      name: tiny
      device: auto
      dtype: auto
      thinking_tokens: 8192
      chat_template_kwargs: {}
    template:
    - 'An agent is about to try this task: {task}

      {observation}

      Give it one short hint.'
    - 'Task: {task}

      {observation}

      In one sentence, what should be done first?'
    max_tokens: 8
  retrieval:
    _target_: mempi.memory.retrieval.Retrieval
    method: bm25
    k:
    - 1
    - 2
    - 4
    embedding_model: tiny
  retrieval_gated:
    _target_: mempi.memory.gated.GatedRetrieval
    method:
    - bm25
    - embedding
    k: 1
    penalty:
    - 10.0
    - 1.0
    - 100.0
    embedding_model: tiny
  mem0:
    _target_: mempi.memory.mem0.Mem0
    infer: null
    short_prompt: false
    k:
    - 1
    - 2
    - 4
    min_score:
    - 0.1
    - 0.7
    max_tokens: 512
    embedding_model: tiny
  memrl:
    _target_: mempi.memory.memrl.MemRL
    candidates:
    - 5
    - 10
    k:
    - 3
    - 1
    min_similarity:
    - 0.5
    - 0.8
    utility_weight:
    - 0.5
    - 0.8
    learning_rate: 0.3
    first_utility: 0.5
    epochs: 1
    max_tokens: 8
    embedding_model: tiny
  memory_r1:
    _target_: mempi.memory.memory_r1.MemoryR1
    model: tiny
    writes: null
    max_tokens: 64
    managed:
    - true
    - false
    candidates: 3
    steps: 1
    tasks_per_step: 2
    group_size: 2
    learning_rate: 0.0002
    temperature: 1.5
    embedding_model: tiny
    device: auto
    dtype: auto
  parammem:
    _target_: mempi.memory.parammem.module.ParamMem
    model: tiny
    adapter: lora
    rank: 16
    alpha: 32
    prefix_length: 16
    learning_rate: 0.0015
    epochs: 1
    examples: null
    first_temperature: 0.2
    later_temperature: 1.0
    teaching_rounds: 1
    teaching_samples: 1
    update_every: 8
    update_epochs: 3
    diversity_tasks: 2
    max_prompt_tokens: 2048
    max_tokens: 8
    embedding_model: tiny
    device: auto
    dtype: auto
  parammem_prefix:
    _target_: mempi.memory.parammem.module.ParamMem
    model: tiny
    adapter: prefix
    rank: 16
    alpha: 32
    prefix_length: 16
    learning_rate: 0.003
    epochs: 1
    examples: null
    first_temperature: 0.2
    later_temperature: 1.0
    teaching_rounds: 0
    teaching_samples: 4
    update_every: 8
    update_epochs: 3
    diversity_tasks: 0
    max_prompt_tokens: 2048
    max_tokens: 8
    embedding_model: tiny
    device: auto
    dtype: auto
  memory_tool:
    _target_: mempi.memory.lessons.memory.MemoryTool
    from_bank: true
    max_listed: 20
    max_calls: 8
    max_tokens: 8
    prune_after: 4
  self_critique:
    _target_: mempi.memory.self_critique.SelfCritique
    max_tokens: 8
  peam:
    _target_: mempi.memory.peam.memory.Peam
    model: tiny
    isolated: true
    sees_frames: false
    hands_back: false
    fit_by_trigger: false
    rank: 4
    dpo_weight: 1.0
    beta: 0.1
    min_confidence:
    - 0.6
    - 0.3
    learning_rate: 0.001
    epochs: 1
    max_prompt_tokens: 2048
    max_tokens: 32
    embedding_model: tiny
    device: auto
    dtype: auto
  distilled:
    _target_: mempi.memory.guided.GuideMemory
    path: null
    stage: distilled
    always_speak: true
    device: auto
    dtype: auto
  shuffled:
    _target_: mempi.memory.controls.Shuffled
    path: null
    device: auto
    dtype: auto
  random_gate:
    _target_: mempi.memory.controls.RandomGate
    path: null
    device: auto
    dtype: auto
  mempi_forced:
    _target_: mempi.memory.guided.GuideMemory
    path: null
    stage: guide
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
  consolidating:
    _target_: mempi.memory.consolidating.Consolidating
    guide:
      _target_: mempi.memory.guided.GuideMemory
      path: null
      stage: guide
      always_speak: false
      device: auto
      dtype: auto
    every: 16
    layers: all
    replay: 0.5
    replay_window: null
    epochs: 8
    learning_rate: 0.001
    hold_out: 0.2
    gate_tasks: 8
    tolerance: 0.0
    min_similarity: 0.98
    retry_temperature: 1.0
    rollback_to: null
    without: []
    embedding_model: tiny
  retry:
    _target_: mempi.memory.controls.Retry
    retry_temperature:
    - 0.5
    - 1.0
    - 2.0
  reflexion:
    _target_: mempi.memory.reflexion.Reflexion
    template: null
    window:
    - 3
    - 1
    retry_temperature:
    - 0.0
    - 1.0
    max_tokens: 8
  paramagent:
    _target_: mempi.memory.parammem.agent.ParamAgent
    module:
      _target_: mempi.memory.parammem.module.ParamMem
      model: tiny
      adapter: lora
      rank: 16
      alpha: 32
      prefix_length: 16
      learning_rate: 0.0015
      epochs: 1
      examples: null
      first_temperature: 0.2
      later_temperature: 1.0
      teaching_rounds: 1
      teaching_samples: 1
      update_every: 8
      update_epochs: 3
      diversity_tasks: 2
      max_prompt_tokens: 2048
      max_tokens: 8
      embedding_model: tiny
      device: auto
      dtype: auto
    template: null
    max_tokens: 8
    window:
    - 3
    - 1
    retry_temperature:
    - 0.0
    - 1.0
  paramagent_plus:
    _target_: mempi.memory.parammem.agent.ParamAgent
    module:
      _target_: mempi.memory.parammem.module.ParamMem
      model: tiny
      adapter: lora
      rank: 16
      alpha: 32
      prefix_length: 16
      learning_rate: 0.0015
      epochs: 1
      examples: null
      first_temperature: 0.2
      later_temperature: 1.0
      teaching_rounds: 1
      teaching_samples: 1
      update_every: 8
      update_epochs: 3
      diversity_tasks: 2
      max_prompt_tokens: 2048
      max_tokens: 8
      embedding_model: tiny
      device: auto
      dtype: auto
    template: null
    max_tokens: 8
    window: 1
    retry_temperature:
    - 0.0
    - 1.0
    similar:
    - 1
    - 2
    embedding_model: tiny
  mempi_retry:
    _target_: mempi.memory.guided.GuideMemory
    path: null
    device: auto
    dtype: auto
    later_temperature: 1.0
    retry_temperature: 0.0
  expert_iteration:
    _target_: mempi.memory.expert_iteration.memory.ExpertIteration
    guide:
      _target_: mempi.memory.guided.GuideMemory
      path: null
      stage: distilled
      always_speak: true
      device: auto
      dtype: auto
    episodes: null
    rounds: null
    samples: 8
    temperature: 1.0
    keep: 2
    learning_rate: null
    epochs: 3
    from_bank: null
  gepa:
    _target_: mempi.memory.gepa.Gepa
    episodes: null
    instruction: ''
    minibatch: 3
    from_bank: null
    temperature: 0.7
    max_tokens: 8
    max_trace_chars: 100
memories:
- none
- distilled
- mempi
memory_models:
  small: tiny
  embedding: tiny
llm: null
compare:
  baselines:
  - none
  - retry
  retrying:
  - retry
  - reflexion
  - paramagent
  - paramagent_plus
  - mempi_retry
  attempts: 2
  max_tokens: null
  confidence: 0.65
  oracle: false
  online: []
  online_batch: 8
  order: given
  probe_tasks: 0
  samples: 1
  sample_temperature: 0.8
  fitted: null
logger:
  _target_: mempi_eval.tracking.Tracker
distributed:
  strategy: ddp
  num_processes: 1
  num_nodes: 1
  node_rank: 0
  main_address: null
  main_port: null
  players: null
  timeout: 300.0
  gradient_checkpointing: false
  recompute_long_passes: true
  offload: false
  zero: {}
split: test
bank: null
corrupt_bank: 0.0
tokenizer: tiny
rollout:
  batch_size: 32
  max_steps: 3
  retries: 2
  max_fault_share: 0.2
  ask_every: null
  ask_after_error: false
  timeout: 900.0
  executor: local
  ray_address: null
max_tasks:
  train: 4
  validation: 2
  test: 4
spending:
  max_cost: null
  max_tokens: null
seed: 0
output_dir: old
stage_dir: old/stages
fresh: false
hinter:
  _target_: mempi.bank.quoting.QuotingHinter
  max_steps: 4
  skip: null
  partial: false
  verbatim: false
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
    max_prompt_tokens: 2048
    max_hint_tokens: 32
    screenshot: false
    screenshot_pixels: 512
  lora:
    enabled: true
    rank: 1
    alpha: 32.0
    modules: []
distill:
  enabled: true
  epochs: 2.0
  learning_rate: 0.0015
  batch_size: 2
  search: false
  hint_kind: null
algo:
  _target_: null
  options: {}
  steps: 5
  tasks_per_step: 2
  group_size: 3
  focus: 0.95
  temperature: 1.0
  max_staleness: 1
  share_repeats: true
  search: true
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
  self_imitation_weight: 0.3
  clip: 0.2
  passes: 1
  max_grad_norm: 1.0
  micro_batch_tokens: 1024
  hint_price: 0.0
  validate_every: 2
  save_every: 2
  fit_window: 10
  fit_penalty: 10.0
  decision: fit
  abstain_every: 1
collect:
  source: auto
  tries: 4
  temperature: 1000.0
  success_reward: 1.0
  unlabelled: success
  judge: null
  preset: auto
  fields:
    records: null
    conversation: null
    messages: null
    task: null
    task_id: null
    success: null
    reward: null
    status: null
  task_pattern: null
  held_out: refuse
logs: null
eval_agent: null
stop_after: null
checkpoints:
  keep: 1
  distill_every: 50
sampler:
  engine: guide
  gpu_memory_share: null
callbacks: {}
keep_work: false
pilot: false
dry_run: false
dry_run_hours: null
