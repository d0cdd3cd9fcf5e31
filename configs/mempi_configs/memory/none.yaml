# @package memory.none
_target_: mempi.memory.none.NoMemory
