# mempi-train --multirun hydra/launcher=slurm hydra.launcher.nodes=2 hydra.launcher.partition=…
defaults:
  - submitit_slurm
  - _self_

name: mempi
nodes: 1
tasks_per_node: 1 # it starts the node's ranks itself
gpus_per_node: 8
cpus_per_task: 64
# On each node: eight ranks may each load a 7B model in float32, and rank 0 gathers the checkpoints. sbatch takes one
# kind of request, so this one gives way to mem_per_gpu or mem_per_cpu.
mem_gb: ${if_equal:[${.mem_per_gpu},${.mem_per_cpu}],[null,null],400,null}
setup: # srun of SLURM 22.05 to 23.02 does not inherit cpus_per_task
  - '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK'
timeout_min: 1440
signal_delay_s: 300 # time to save before the limit
max_num_timeout: 20 # requeues after time-outs; those after pre-emption are not counted
