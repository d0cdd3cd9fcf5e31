# @package memory.retrieval_gated
_target_: mempi.memory.gated.GatedRetrieval
method: [bm25, embedding]
k: 1 # each method and k plays the training split once
penalty: [10.0, 1.0, 100.0] # on the squares of the gate's weights
embedding_model: ${memory_models.embedding}
