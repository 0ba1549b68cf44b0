#!/usr/bin/env bash
# usage: slurm/sweep.sh [--recipes A,B] [--lrs X,Y] [--seeds M,N] [--at_once K] [--dry_run] [LM_TRAIN_OPTION...]
#
# Submits a job array with one pretrain.sh for each combination, all on the same data, and prints its id. A run's
# folder is like RUNS/galore_60m-lr0.01-seed1. Run it again to list the finished runs' scores and submit the rest.
#   --recipes   names or files (default: the site file's RECIPE)
#   --lrs       learning rates (default: each recipe's own)
#   --seeds     seeds (default: lm-train's)
#   --at_once   the most runs at a time
#   --dry_run   shows what it would submit
# Other arguments go to every run.
here=$(dirname "$(realpath "$0")") script=sweep.sh
# sbatch runs a copy of this file. Under --chdir, squeue puts the original's relative path in the wrong folder.
[[ $0 != */slurm_script ]] || here=${LMSUITE_SLURM:-$(squeue -hj "$SLURM_JOB_ID" -o %o | sed -n '1s,/[^/]*\.sh\b.*,,p')}
[[ -e ${here:=slurm}/common.sh ]] || here=${SLURM_SUBMIT_DIR:-.}/${here#"$PWD"/}
set -euo pipefail
source "$here/common.sh"

# choose_run INDEX: sets `run`, pretrain.sh's arguments.
choose_run() {
    local seed=${seeds[$1 % ${#seeds[@]}]} lr=${lrs[$1 / ${#seeds[@]} % ${#lrs[@]}]}
    local recipe=${recipes[$1 / ${#seeds[@]} / ${#lrs[@]}]:-$RECIPE}
    run=(--recipe "$recipe" ${lr:+--lr "$lr"} ${seed:+--seed "$seed"} "${common[@]}"
        --save_dir "$RUNS/$(basename -- "$recipe" .json)${lr:+-lr$lr}${seed:+-seed$seed}")
}

# read_list NAME TEXT
read_list() {
    [[ $2 =~ ^[^,]+(,[^,]+)*$ ]] || refuse "--$1: '$2' is not a list like a,b"
    IFS=, read -ra "$1" <<<"${2//, /,}"
}

arguments=("$@") recipes=('') lrs=('') seeds=('') common=() at_once='' dry_run=''
while (($# > 0)); do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
        --recipes | --lrs | --seeds) read_list "${1#--}" "${2:-}" && shift ;;
        --at[-_]once) require_count "$1" "${2:-}" && at_once=$2 && shift ;;
        --dry[-_]run) dry_run=yes ;;
        --recipe | --lr | --seed) refuse "$1: a sweep takes ${1}s" ;;
        --save[-_]dir | --checkpoint[-_]dir) refuse "$1: each run has its own folder; set RUNS in the site file" ;;
        *) common+=("$1") ;;
    esac
    shift
done

if [[ $0 == */slurm_script && -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    choose_run "$SLURM_ARRAY_TASK_ID"
    exec "$LMSUITE_SLURM/pretrain.sh" "${run[@]}"
fi

forget_this_job
require_programs
tasks=''
declare -A folders
for ((task = 0; task < ${#recipes[@]} * ${#lrs[@]} * ${#seeds[@]}; task++)); do
    choose_run $task
    plan_run "${run[@]}"
    require_run_data
    require_same_weights
    [[ -z ${folders[$save_dir]:-} ]] || refuse "two runs would share $save_dir; name each value once"
    folders[$save_dir]=taken
    if is_finished; then say_finished; else say "task $task is $save_dir" && tasks+=,$task; fi
done
[[ -n $tasks ]] || exit 0

# Its tasks become pretrain.sh, so they take that script's options, under the site's.
read -ra directives <<<"$(sed -n 's/^#SBATCH //p' "$LMSUITE_SLURM/pretrain.sh" | tr '\n' ' ')"
submit "${directives[@]}" --job-name=sweep --output=%x-%A_%a.log "${gpu_job[@]}" \
    "--array=${tasks#,}${at_once:+%$at_once}" "$self" "${arguments[@]}"
