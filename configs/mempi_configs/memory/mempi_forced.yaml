# @package memory.mempi_forced
_target_: mempi.memory.guided.GuideMemory
path: ${memory.mempi.path}
stage: guide
always_speak: true
device: ${oc.select:guide.device,auto}
dtype: ${oc.select:guide.dtype,auto}
