# @package memory.mempi_forced
_target_: mempi.memory.guided.GuideMemory
path: null # a guide folder; null: the one in the run folder named below
stage: guide
always_speak: true
device: ${oc.select:guide.device,auto}
dtype: ${oc.select:guide.dtype,auto}
