#!/bin/sh
#SBATCH --job-name=hsa-stress
#SBATCH --array=1-4
#SBATCH --gpus=1
#SBATCH --time=01:00:00
#
# The suite in four shards, a GPU each. Submit it, and a job that merges the results:
#
#   job=$(sbatch --parsable slurm-array.sh)
#   sbatch --dependency="afterany:$job" --wrap "hsa-stress report shards-$job/* --out report-$job"

exec hsa-stress run --device hardware --offline --expect-gpus 1 \
    --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" \
    --out "shards-$SLURM_ARRAY_JOB_ID/$SLURM_ARRAY_TASK_ID"
