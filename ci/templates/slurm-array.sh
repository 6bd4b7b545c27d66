#!/bin/sh
#SBATCH --job-name=hsa-stress
#SBATCH --array=1-4
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=01:00:00
#
# The suite in four shards, a GPU each. Submit it, and a job that merges the results:
#
#   job=$(sbatch --parsable slurm-array.sh)
#   sbatch --dependency="afterany:$job" --wrap "hsa-stress report shards-$job/* --out report-$job"
#
# To run one shard again, name its index and the first job, and then merge again:
#
#   sbatch --array=3 slurm-array.sh "$job"

# The last index of --array above. Slurm's own count covers only the indices of this submission.
shards=4
job=${1:-$SLURM_ARRAY_JOB_ID}

exec hsa-stress run --device hardware --offline --expect-gpus 1 \
    --shard "$SLURM_ARRAY_TASK_ID/$shards" \
    --out "shards-$job/$SLURM_ARRAY_TASK_ID"
