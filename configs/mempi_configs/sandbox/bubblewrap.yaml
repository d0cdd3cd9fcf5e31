_target_: mempi_envs.terminal.bubblewrap.Bubblewrap
command_seconds: 20
memory_mib: 1024 # for each process
processes: 128
disk_mib: 256
output_chars: 4000
system: / # the folder whose programs the sandbox uses, such as an unpacked image
