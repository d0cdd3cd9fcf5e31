# @package memory.mem0
_target_: mempi.memory.mem0.memory.Mem0
infer: null # extract facts with the llm; null: only if that is an endpoint, or with short_prompt
short_prompt: false # ours, of some 200 tokens, for a small model; Mem0's own has some 8,000
k: [1, 2, 4]
min_score: [0.1, 0.7]
max_tokens: 512 # of an extraction
embedding_model: ${memory_models.embedding}
