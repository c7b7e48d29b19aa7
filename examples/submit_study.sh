#!/bin/bash
# examples/submit_study.sh OUT [options of mvba study]
# Submits an array job for the unfinished cells, and a job for the report that waits for it.
# A cell that nears the time limit saves, and queues itself again.
# Set partition and account with SBATCH_PARTITION and SBATCH_ACCOUNT.
set -euo pipefail
study=$(printf '%q ' mvba study --out "$@")
cells=$(mvba study --out "$@" --dry_run |
    awk '$1 ~ /^[0-9]+$/ && !/ finished *$/ { print $1 }' | paste -sd, -)
after=()
if [ -n "$cells" ]; then
    array=$(sbatch --parsable --job-name=mvba-cell --array="$cells" --gpus=1 --cpus-per-task=8 \
        --time=4:00:00 --signal=USR1@120 --requeue --open-mode=append <<SCRIPT
#!/bin/bash
srun $study --cell "\$SLURM_ARRAY_TASK_ID"
status=\$?
if [ "\$status" -eq 138 ]; then # 128 + SIGUSR1: saved before the time limit, but not finished
    scontrol requeue "\${SLURM_ARRAY_JOB_ID}_\${SLURM_ARRAY_TASK_ID}"
fi
exit "\$status"
SCRIPT
    )
    # afterany: the report also lists the cells that failed.
    after=(--dependency="afterany:${array%%;*}")
fi
sbatch --job-name=mvba-report --time=0:20:00 ${after[@]+"${after[@]}"} <<SCRIPT
#!/bin/bash
exec $study --report_only
SCRIPT
