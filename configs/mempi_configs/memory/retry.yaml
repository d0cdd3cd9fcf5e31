# @package memory.retry
_target_: mempi.memory.controls.Retry
retry_temperature: [0.5, 1.0, 2.0] # of the agent, after its first attempt
