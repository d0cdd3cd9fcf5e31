# @package _global_
# What the runs on public benchmarks share. The agent's prompt is short, and was chosen on training tasks.
agent:
  template: "{hint}Task: {task}\nDone so far: {done}.\nNext action:"
  length_penalty: 1.0
memory:
  retrieval: {method: [bm25, embedding], k: [1, 2]}
compare: {baselines: [retrieval]}
