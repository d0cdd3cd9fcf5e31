# @package memory.paramagent_plus
_target_: mempi.memory.parammem.agent.ParamAgent
module: ${memory.parammem}
template: ${memory.reflexion.template}
max_tokens: ${memory.reflexion.max_tokens}
window: 1
retry_temperature: [0.0, 1.0]
similar: [1, 2] # solved problems whose hints a later attempt also sees
embedding_model: ${memory_models.embedding}
