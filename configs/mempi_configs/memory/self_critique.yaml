# @package memory.self_critique
_target_: mempi.memory.self_critique.SelfCritique
max_tokens: 64 # of a critique
