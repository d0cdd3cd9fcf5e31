# @package memory.memory_r1
_target_: mempi.memory.memory_r1.memory.MemoryR1
model: ${memory_models.small} # of both policies
writes: null # the updated entry and the hint; false: each policy answers with one token; null: true from 1B parameters
max_tokens: 64 # of what it writes
managed: [true, false] # false: the answer policy reads the whole bank
candidates: 3 # that the answer policy sees; at most 9
steps: 20 # of GRPO, for each policy
tasks_per_step: 4
group_size: 8
learning_rate: 2e-4
temperature: 1.5 # of the choices in training; text is sampled at 1
embedding_model: ${memory_models.embedding}
device: ${oc.select:guide.device,auto}
dtype: ${oc.select:guide.dtype,auto}
