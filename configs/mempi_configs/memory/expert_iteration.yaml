# @package memory.expert_iteration
_target_: mempi.memory.expert_iteration.memory.ExpertIteration
guide: ${memory.distilled} # round 0
episodes: null # of the agent, validation included; null: as many as Stage 2 played
rounds: null # null: as many as Stage 2 has validations after step 0, and at least 2
samples: 8 # hints for a task at each visit; those that it has not played yet are played
temperature: 1.0 # of those hints
keep: 2 # of a task's best hints, to train on
learning_rate: null # each round takes the best of a list on validation; null: those of Stage 1 and Stage 2
epochs: 3 # in each round, over all the winners so far
from_bank: null # replay the bank's hints for tasks with no winner; null: if the run's guide was trained on a bank
