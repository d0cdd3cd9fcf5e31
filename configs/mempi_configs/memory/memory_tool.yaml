# @package memory.memory_tool
_target_: mempi.memory.lessons.memory.MemoryTool
from_bank: true # start with a file for each of the bank's tasks; false: with none
max_listed: 20 # beyond this many files, they are searched
max_calls: 8 # replies in one use of the tools
max_tokens: 256 # of each
prune_after: 4 # tasks that read a file to no avail; null: never
