# @package memory.memrl
_target_: mempi.memory.memrl.MemRL
candidates: [5, 10] # recalled by similarity
k: [3, 1] # kept of those
min_similarity: [0.5, 0.8]
utility_weight: [0.5, 0.8] # λ: of utility against similarity
learning_rate: 0.3 # α
first_utility: 0.5
epochs: 1 # over the training tasks
max_tokens: 64 # of a reflection
embedding_model: ${memory_models.embedding}
