# @package memory.shuffled
_target_: mempi.memory.controls.Shuffled
path: ${memory.mempi.path}
device: ${oc.select:guide.device,auto}
dtype: ${oc.select:guide.dtype,auto}
