#!/usr/bin/env bash
# usage: [sbatch] slurm/evaluate.sh MODEL_FOLDER [LM_EVAL_OPTION...]
#
# Scores a run, a checkpoint or an export on the job's ranks, and writes MODEL_FOLDER/evaluation.json. A run is scored
# on its own validation data, in its layout and length; other models on DATA/validation.h5. The options win over both.
# With --all_checkpoints it writes evaluations.jsonl instead, a line for each.
# Without sbatch it submits itself, with the site file's GPU_JOB.
#SBATCH --job-name=evaluate --output=%x-%j.log --nodes=1 --ntasks-per-node=1 --gres=gpu:1 --cpus-per-task=4
#SBATCH --time=01:00:00
here=$(dirname "$(realpath "$0")") script=evaluate.sh
# sbatch runs a copy of this file. Under --chdir, squeue puts the original's relative path in the wrong folder.
[[ $0 != */slurm_script ]] || here=${LMSUITE_SLURM:-$(squeue -hj "$SLURM_JOB_ID" -o %o | sed -n '1s,/[^/]*\.sh\b.*,,p')}
[[ -e ${here:=slurm}/common.sh ]] || here=${SLURM_SUBMIT_DIR:-.}/${here#"$PWD"/}
set -euo pipefail
source "$here/common.sh"
source "$here/job.sh"

[[ -d ${1:-} ]] || refuse "'${1:-}' is not a folder; name a run, a checkpoint or an export"
require_programs
submit_unless_in_job gpus "$@"
evaluate_run "$@"
