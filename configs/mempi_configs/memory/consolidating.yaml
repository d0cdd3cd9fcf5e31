# @package memory.consolidating
_target_: mempi.memory.consolidating.Consolidating
guide: ${memory.mempi} # version 0
every: 16 # episodes between two versions
layers: all # or feed_forward
replay: 0.5 # older hints for each new one
replay_window: null # replay only from this many of the latest, where old ones may be out of date
epochs: 8
learning_rate: 1e-3
hold_out: 0.2 # the share of the stream's tasks that is kept for the gate
gate_tasks: 8 # the latest of those
tolerance: 0.0 # how much worse a new version may be
min_similarity: 0.98 # at which the store answers instead of the guide
retry_temperature: 1.0 # of the agent, where it has several attempts
rollback_to: null # a version, for a memory that is loaded
without: [] # ids of episodes or tasks to rebuild a loaded memory without
embedding_model: ${memory_models.embedding}
