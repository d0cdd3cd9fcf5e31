#!/bin/bash
# Without submitit: sbatch --nodes=2 train/launch/train.sbatch experiment=paper_alfworld output_dir=…
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --requeue
#SBATCH --open-mode=append

export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # srun of SLURM 22.05 to 23.02 does not inherit it
main=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
exec srun bash -c 'exec mempi-train "$@" distributed.node_rank="$SLURM_NODEID"' bash "$@" \
  distributed.num_nodes="$SLURM_JOB_NUM_NODES" distributed.main_address="$main" \
  distributed.main_port=$((20000 + SLURM_JOB_ID % 10000))
