defaults:
  - shared/shell@_here_
  - _self_

_target_: mempi_envs.terminal.harbor.suite.Harbor
data_dir: ??? # a folder of task folders, or one task
max_steps: 30
reward: reward # the one that counts, where a task's tests give several
network: false # with Docker, give the network to the tasks that ask for it; most of Terminal-Bench's tests do
timeout: 3600 # a reset may build an image, and the last step runs the tests
sandbox:
  command_seconds: 300
  memory_mib: 4096
  processes: 512
  disk_mib: 2048
