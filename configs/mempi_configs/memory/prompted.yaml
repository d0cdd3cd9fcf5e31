# @package memory.prompted
_target_: mempi.memory.controls.Prompted
llm:
  _target_: mempi.llm.local_model.LocalModel
  name: ${memory_models.small}
  device: ${oc.select:guide.device,auto}
  dtype: ${oc.select:guide.dtype,auto}
  thinking_tokens: 8192
  chat_template_kwargs: {}
template:
  - "An agent is about to try this task: {task}\n{observation}\nGive it one short hint."
  - "Task: {task}\n{observation}\nIn one sentence, what should be done first?"
max_tokens: 32
