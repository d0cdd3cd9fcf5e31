# @package memory.memory_r1
_target_: mempi.memory.memory_r1.MemoryR1
model: ${memory_models.small} # of both policies
managed: [true, false] # false: the selector picks from the whole bank
candidates: 3 # that the selector sees
steps: 20 # of GRPO, for each policy
tasks_per_step: 4
group_size: 8
learning_rate: 2e-4
temperature: 1.5 # of the choices in training
embedding_model: ${memory_models.embedding}
device: ${oc.select:guide.device,auto}
dtype: ${oc.select:guide.dtype,auto}
