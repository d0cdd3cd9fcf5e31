# @package memory.peam
_target_: mempi.memory.peam.memory.Peam
model: ${memory_models.small}
isolated: true # false: one adapter for all categories
sees_frames: false # the model is a vision-language model, and sees each turn's screenshot
hands_back: false # once a fast action goes wrong, the slow agent finishes the episode
fit_by_trigger: false # fitting plays a stream, and consolidates only when the trigger fires
rank: 32
dpo_weight: 1.0 # 0 clones the successes only
beta: 0.1
min_confidence: [0.6, 0.3] # below it, the slow agent acts
learning_rate: 1e-3
epochs: 6
max_prompt_tokens: ${memory.parammem.max_prompt_tokens}
max_tokens: 32 # of an action
embedding_model: ${memory_models.embedding}
device: ${oc.select:guide.device,auto}
dtype: ${oc.select:guide.dtype,auto}
