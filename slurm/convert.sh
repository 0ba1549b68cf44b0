#!/usr/bin/env bash
# usage: [sbatch] slurm/convert.sh MODEL_FOLDER [OUTPUT_FOLDER] [LM_CONVERT_OPTION...]
#
# Exports a run's newest checkpoint, or the one named, for Hugging Face; by default to MODEL_FOLDER/export.
# A hub name's export goes to RUNS/OWNER--NAME/export.
# Without sbatch it submits itself, with the site file's CPU_JOB.
#SBATCH --job-name=convert --output=%x-%j.log --time=01:00:00 --requeue --open-mode=append
here=$(dirname "$(realpath "$0")") script=convert.sh
# sbatch runs a copy of this file. Under --chdir, squeue puts the original's relative path in the wrong folder.
[[ $0 != */slurm_script ]] || here=${LMSUITE_SLURM:-$(squeue -hj "$SLURM_JOB_ID" -o %o | sed -n '1s,/[^/]*\.sh\b.*,,p')}
[[ -e ${here:=slurm}/common.sh ]] || here=${SLURM_SUBMIT_DIR:-.}/${here#"$PWD"/}
set -euo pipefail
source "$here/common.sh"
source "$here/allocation.sh"

model=${1:-}
require_programs
require_model "$model" "a run, a checkpoint or a hub model"
as_path model results
read_arguments lm-convert "${@:2}"
submit_unless_in_job cpus "$@"
complete_cpu_request
((${#operands[@]} > 0)) || set -- "$1" "$results/export" "${@:2}"
exec lm-convert "$model" "${@:2}"
