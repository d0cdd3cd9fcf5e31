# @package memory.mempi_retry
_target_: mempi.memory.guided.GuideMemory
path: ${memory.mempi.path}
device: ${oc.select:guide.device,auto}
dtype: ${oc.select:guide.dtype,auto}
later_temperature: 1.0 # of its hints after the first attempt, when it always speaks
retry_temperature: 0.0 # of the agent
