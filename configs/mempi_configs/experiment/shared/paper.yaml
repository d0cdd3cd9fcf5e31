# @package _global_
# The paper's model, group size and steps. It gives no learning rates, KL weight or λ: those here are untried guesses.
defaults:
  - override /guide: qwen
  - _self_

memories: [all]
agent:
  base_url: ${oc.env:OPENAI_BASE_URL,http://localhost:8000/v1}
  model: ${oc.env:MEMPI_AGENT_MODEL,Qwen/Qwen2.5-72B-Instruct}
eval_agent: # the paper evaluates with another, stronger agent than it trains against
  base_url: ${oc.env:MEMPI_EVAL_BASE_URL,${agent.base_url}}
  model: ${oc.env:MEMPI_EVAL_AGENT_MODEL,${agent.model}}
hinter:
  model: {base_url: "${agent.base_url}", model: "${agent.model}"}
guide: # these also hold for another guide=
  prompt:
    template: "Task: {task}\n{observation}\nWrite one short hint."
    max_prompt_tokens: ${if_equal:${guide.prompt.screenshot},true,6144,4096} # with room for a screenshot
    max_hint_tokens: 96
  lora: {rank: 64, alpha: 64}
collect: {source: explore, tries: 4}
distill: {epochs: 3, learning_rate: 1e-4, batch_size: 16}
algo:
  steps: 200
  tasks_per_step: 16
  max_staleness: 4 # ours, so that the endpoint is kept busy; 0 is on-policy
  learning_rate: 1e-5
  reward: {length_weight: 0.1}
  micro_batch_tokens: 8192
  validate_every: 20
distributed: {gradient_checkpointing: true}
memory:
  retrieval: {method: [bm25, embedding]}
  memory_r1: {steps: 200, learning_rate: 1e-5}
  parammem: {rank: 128, alpha: 32, learning_rate: [2e-5, 1e-4], epochs: 3, max_tokens: 96}
  parammem_prefix: {learning_rate: 1e-3, epochs: 3, max_tokens: 96}
  prompted: {max_tokens: 96}
