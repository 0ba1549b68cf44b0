#!/usr/bin/env bash
# usage: [sbatch] slurm/evaluate.sh MODEL_FOLDER [LM_EVAL_OPTION...]
#
# Scores a run, a checkpoint or an export on the job's ranks, and writes MODEL_FOLDER/evaluation.json. A run is scored
# on its own validation data, in its layout and length; other models on DATA/validation.h5. The options win over both.
# With --all_checkpoints it writes evaluations.jsonl instead, a line for each. A hub name's go to RUNS/OWNER--NAME.
# Without sbatch it submits itself, with the site file's GPU_JOB.
#SBATCH --job-name=evaluate --output=%x-%j.log --gres=gpu:default:0 --time=01:00:00 --requeue --open-mode=append
here=$(dirname "$(realpath "$0")") script=evaluate.sh
# sbatch runs a copy of this file. Under --chdir, squeue puts the original's relative path in the wrong folder.
[[ $0 != */slurm_script ]] || here=${LMSUITE_SLURM:-$(squeue -hj "$SLURM_JOB_ID" -o %o | sed -n '1s,/[^/]*\.sh\b.*,,p')}
[[ -e ${here:=slurm}/common.sh ]] || here=${SLURM_SUBMIT_DIR:-.}/${here#"$PWD"/}
set -euo pipefail
source "$here/common.sh"
source "$here/job.sh"

successor=("$self" "$@") model=${1:-}
require_programs
require_model "$model" "a run, a checkpoint, an export or a hub model"
as_path model results
check_evaluation "$model" "${@:2}"
submit_unless_in_job gpus "$@"
count_ranks
complete_gpu_request
evaluate_run "$model" "${@:2}"
