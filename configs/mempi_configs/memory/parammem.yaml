# @package memory.parammem
_target_: mempi.memory.parammem.module.ParamMem
model: ${memory_models.small}
adapter: lora # or prefix
rank: 16 # the authors, with a far larger model: rank 128, alpha 32, learning rate 2e-5, 3 epochs
alpha: 32
prefix_length: 16
learning_rate: 1.5e-3
epochs: 6
examples: null # train on only this many of the bank's hints
first_temperature: 0.2
later_temperature: 1.0
teaching_rounds: [0, 1, 2, 3] # of refitting on its own and the agent's useful reflections
teaching_samples: 4 # for each training task that still fails
update_every: 8 # online: new examples that set off an update
update_epochs: 3
diversity_tasks: 16 # on which ten samples are compared
max_prompt_tokens: ${oc.select:guide.prompt.max_prompt_tokens,${oc.select:env.guide_tokens,512}}
max_tokens: 32
embedding_model: ${memory_models.embedding}
device: ${oc.select:guide.device,auto}
dtype: ${oc.select:guide.dtype,auto}
