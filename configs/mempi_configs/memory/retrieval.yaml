# @package memory.retrieval
_target_: mempi.memory.retrieval.Retrieval
method: bm25 # or embedding
k: [1, 2, 4] # a number, or a list to choose from on the validation split
embedding_model: sentence-transformers/all-MiniLM-L6-v2
