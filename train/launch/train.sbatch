#!/bin/bash
# Without submitit: sbatch --nodes=2 train/launch/train.sbatch experiment=paper_alfworld output_dir=…
# Options before the script's name win over these.
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=400G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

max_requeues=20

# The signal above comes to this shell, ten minutes before the time limit.
save_and_requeue() {
  scancel --signal=TERM "$SLURM_JOB_ID" # to the tasks alone; srun would answer a SIGTERM by killing them
  wait "$step" && exit
  if [ "${SLURM_RESTART_COUNT:-0}" -ge $max_requeues ]; then
    echo "error: requeued $max_requeues times already; the same command goes on from what is saved" >&2
    exit 1
  fi
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap save_and_requeue USR1
trap 'wait "$step"; exit' TERM # cancelled or pre-empted: SLURM has told the tasks too, and the job ends with this shell

export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # srun of SLURM 22.05 to 23.02 does not inherit it
main=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# In the background, as bash runs no trap while a command is in the foreground.
srun bash -c 'exec mempi-train "$@" distributed.node_rank="$SLURM_NODEID"' bash "$@" \
  distributed.num_nodes="$SLURM_JOB_NUM_NODES" distributed.main_address="$main" \
  distributed.main_port=$((20000 + SLURM_JOB_ID % 10000)) &
step=$!
wait "$step"
