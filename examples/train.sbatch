#!/bin/bash
# sbatch examples/train.sbatch OUT [options of mvba train]
# Two minutes before the time limit the run saves, and the job queues itself again.
#SBATCH --job-name=mvba
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun mvba train --out "$1" --trainer.num_nodes "$SLURM_JOB_NUM_NODES" \
    --trainer.devices "${SLURM_NTASKS_PER_NODE:-1}" "${@:2}"
status=$?
if [ "$status" -eq 138 ]; then # 128 + SIGUSR1: saved, but not finished
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
