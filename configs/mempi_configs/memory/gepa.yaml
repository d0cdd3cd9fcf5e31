# @package memory.gepa
_target_: mempi.memory.gepa.Gepa
episodes: null # of the agent, validation included; null: as many as Stage 2 played
instruction: "" # to start from
minibatch: 3 # training episodes for each reflection
from_bank: null # the reflection also reads the bank's hints for those tasks; null: if the run's guide was trained on a bank
temperature: 0.7 # of a reflection
max_tokens: 512 # of a reflection, and so of the instruction
max_trace_chars: 3000 # that it reads of each task, episode and feedback
