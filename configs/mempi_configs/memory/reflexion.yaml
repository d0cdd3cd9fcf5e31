# @package memory.reflexion
_target_: mempi.memory.reflexion.Reflexion
template: null # replaces the prompt for a reflection: {task}, {trace}
window: [3, 1] # the latest reflections that an attempt sees
retry_temperature: [0.0, 1.0] # of the agent, after its first attempt
max_tokens: 64
