# @package _global_
# mempi-eval experiment=errands_baselines run=<the quickstart's folder>
# For reflections and facts of any use, add a chat model as llm=…, and for a small one memory.mem0.short_prompt=true.
run: ???
memories: [none, prompted, retrieval, retrieval_gated, mem0, memrl, memory_r1, parammem, parammem_prefix, distilled,
  shuffled, random_gate, mempi_forced, mempi, retry, reflexion, paramagent, paramagent_plus, mempi_retry]
compare: {baselines: [mempi, mempi_retry], attempts: 3}
memory:
  retrieval: {method: [bm25, embedding]}
  reflexion:
    template: # a small model answers these very differently
      - "Task: {task}\n{trace}\nThat attempt failed. Write a different plan for the next attempt."
      - null
  paramagent: {retry_temperature: 0.0} # chosen on validation, for both
  paramagent_plus: {retry_temperature: 0.0}
