# @package memory.retrieval
_target_: mempi.memory.retrieval.Retrieval
method: bm25 # or embedding
k: [1, 2, 4] # here and in most memories, a list is chosen from on the validation split
embedding_model: ${memory_models.embedding}
