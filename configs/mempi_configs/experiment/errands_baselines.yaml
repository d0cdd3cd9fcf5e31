# @package _global_
# mempi-eval experiment=errands_baselines run=<the quickstart's folder>
# For reflections and facts of any use, add a chat model as llm=…, and for a small one memory.mem0.short_prompt=true.
run: ???
memories: [none, prompted, retrieval, retrieval_gated, mem0, memrl, memory_r1, parammem, parammem_prefix, distilled,
  shuffled, random_gate, mempi_forced, mempi, retry, reflexion, paramagent, paramagent_plus, mempi_retry]
compare: {baselines: [mempi, mempi_retry], attempts: 3}
memory: # the stores are fitted in at most about 420 episodes, so that a bank from 480 makes Mem-π's 900
  retrieval: {method: [bm25, embedding]}
  retrieval_gated: {method: embedding, penalty: 10.0}
  memrl: {candidates: 5}
  memory_r1: {writes: true, managed: true, steps: 12, tasks_per_step: 2, group_size: 4}
  reflexion:
    template: # a small model answers these very differently
      - "Task: {task}\n{trace}\nThat attempt failed. Write a different plan for the next attempt."
      - null
  paramagent: # chosen on validation, for both
    template: ${memory.reflexion.template[0]}
    retry_temperature: 0.0
    window: 3
  paramagent_plus:
    template: ${memory.paramagent.template}
    retry_temperature: 0.0
    similar: 1
