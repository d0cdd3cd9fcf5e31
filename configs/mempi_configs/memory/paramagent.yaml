# @package memory.paramagent
_target_: mempi.memory.parammem.agent.ParamAgent
module: ${memory.parammem}
template: ${memory.reflexion.template}
max_tokens: ${memory.reflexion.max_tokens}
window: [3, 1]
retry_temperature: [0.0, 1.0]
