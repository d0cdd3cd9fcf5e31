_target_: mempi_envs.terminal.docker.Docker
command_seconds: 20
memory_mib: 1024
processes: 128
disk_mib: 256 # for each file, unless disk_quota is set
output_chars: 4000
image: ubuntu:24.04 # pull it first; it needs bash and coreutils
disk_quota: false # few storage drivers can
