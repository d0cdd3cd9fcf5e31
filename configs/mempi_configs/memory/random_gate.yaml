# @package memory.random_gate
_target_: mempi.memory.controls.RandomGate
path: ${memory.mempi.path}
device: ${oc.select:guide.device,auto}
dtype: ${oc.select:guide.dtype,auto}
