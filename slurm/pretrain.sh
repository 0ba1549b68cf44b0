#!/usr/bin/env bash
# usage: [sbatch [SBATCH_OPTION...]] slurm/pretrain.sh [LM_TRAIN_OPTION...]
#
# Trains, evaluates and exports a model, through time limits, pre-emption and crashes. With no arguments it trains the
# site file's RECIPE (llama_60m) on DATA/train.h5, in RUNS/RECIPE. The arguments go to lm-train:
#   sbatch --nodes=2 --gpus-per-node=4 --cpus-per-gpu=4 slurm/pretrain.sh --recipe galore_1b
# It starts a rank for each GPU. A request that says nothing of GPUs queues again, for one GPU and four cores a task.
# It stops when the run is finished, on bad input, at --stop_after, on scancel, and after STARTS_WITHOUT_PROGRESS starts
# from one checkpoint. The same command then resumes. Without sbatch it submits itself, with the site file's GPU_JOB.
#
# Under --init_from or --continue_from, the run's folder gets the suffix -from-OTHER. With your own --data_path, the
# model is evaluated only if you give a --val_data_path too. The site file's TRAIN_OPTIONS override a --config file.
# sbatch accepts --mem-per-gpu only if you name the GPUs too. The gpu:default:0 that squeue may show asks for nothing.
# To submit a copy of this script from another folder, export LMSUITE_SLURM as the original's folder.
#
# If a request says nothing of GPUs and the partition has none, the job stops; it never trains on CPUs unasked.
# srun gets 300 seconds to start the ranks (--immediate), and as long for the rest to exit after the first (--wait).
# SRUN_OPTIONS can change both. A finished run's folder has export/, any evaluation.json and a file named finished.
# Exit status: 0 finished, 1 gave up, 2 bad input, 75 stopped by --stop_after or scancel, or queued again.
#SBATCH --job-name=pretrain --output=%x-%j.log --gres=gpu:default:0
#SBATCH --time=04:00:00 --signal=B:USR1@300 --requeue --open-mode=append
trap 'signalled=yes' USR1 TERM
here=$(dirname "$(realpath "$0")") script=pretrain.sh
# sbatch runs a copy of this file. Under --chdir, squeue puts the original's relative path in the wrong folder.
[[ $0 != */slurm_script ]] || here=${LMSUITE_SLURM:-$(squeue -hj "$SLURM_JOB_ID" -o %o | sed -n '1s,/[^/]*\.sh\b.*,,p')}
[[ -e ${here:=slurm}/common.sh ]] || here=${SLURM_SUBMIT_DIR:-.}/${here#"$PWD"/}
set -euo pipefail
source "$here/common.sh"
source "$here/job.sh"

newest_step() {
    local folder newest=0
    for folder in "$save_dir"/model_*; do
        [[ ! $folder =~ /model_([1-9][0-9]*)$ ]] || ((BASH_REMATCH[1] < newest)) || newest=${BASH_REMATCH[1]}
    done
    echo "$newest"
}

# finish STATUS MESSAGE...
finish() {
    rm -f "$starts_file"
    rmdir "$save_dir" 2>/dev/null || true
    (($# == 1)) || say "${@:2}"
    exit "$1"
}

# Sets `starts`: how often this job has started from the newest checkpoint. They are counted beforehand and on disk,
# since a failed node leaves no chance to count.
require_progress() {
    step=$(newest_step) starts=$(grep -cx "$step" "$starts_file" 2>/dev/null) || starts=0
    ((starts < STARTS_WITHOUT_PROGRESS)) || finish 1 "giving up: $starts starts have not got past step $step." \
        "Correct the cause above, then submit the same command to resume"
}

# A job that began before --stop_after never passes it, even if SLURM starts it again just there.
stop_if_asked() {
    [[ -n $stop_after && -s $starts_file ]] || return 0
    (($(head -n 1 "$starts_file") >= stop_after || $(newest_step) < stop_after)) ||
        finish 75 "stopping at --stop_after $stop_after"
}

count_start() {
    stop_if_asked
    require_progress
    { mkdir -p "$save_dir" && echo "$step" >>"$starts_file"; } ||
        finish 1 "giving up: $save_dir cannot be written. Check its quota, then submit the same command to resume"
    say "job $this_job starts from step $step at $(date '+%F %T') on $SLURM_JOB_NODELIST"
}

# lm-train also stops by its own clock, for sites that send no warning and for saves that outlast it.
train_evaluate_export() {
    local seconds description limit=()
    description=$(describe_run) seconds=$(seconds_in TimeLeft)
    [[ -z $seconds || -n $states_wall_time ]] || limit=(--wall_time "$seconds")
    run_ranks "${train[@]}" "${limit[@]}" || return
    [[ -z ${uses_site_data:-}$(validation_paths option) ]] ||
        evaluate_run "$save_dir" "--device=$(option device)" || return
    supervise lm-convert "$save_dir" "$save_dir/export" || return
    printf '%s\n' "$description" "$(describe_end)" >"$save_dir/finished"
}

successor=("$self" "$@")
require_programs
count_ranks
plan_run "$@"
states_wall_time=''
{ [[ $(option wall_time) == 0.0 ]] && ! is_given wall_time; } || states_wall_time=yes
require_run_data
submit_unless_in_job gpus "$@"
complete_gpu_request

say "$(quoted "${train[@]}")"
export LMSUITE_FIRST_JOB=${LMSUITE_FIRST_JOB:-$SLURM_JOB_ID}
starts_file=$save_dir/.starts-$LMSUITE_FIRST_JOB stop_after=$(option stop_after)
trap 'pass_signal_on USR1' USR1
trap 'pass_signal_on USR1; requeue_if_evicted' TERM

while true; do
    count_start
    status=0
    train_evaluate_export || status=$?
    case $status in
        0) say_finished && finish 0 ;;
        2) finish 2 "stopping: the input is bad. Correct what is named above, then submit again" ;;
        75) stop_if_asked ;;
    esac
    [[ -z ${LMSUITE_SWEEP:-} ]] || ! grep -qs '^  "diverged_after":' "$save_dir/settings.json" ||
        finish 1 "stopping: the run has diverged, which the sweep counts as its result"
    fate=$(shielded fate_of_job)
    [[ $fate != cancelled ]] ||
        finish 75 "stopping at step $(newest_step): the job was cancelled. The same command resumes"
    [[ $fate != running ]] || require_progress
    # A crash is tried again here, which saves the wait in the queue. If that fails too, other nodes may do better.
    if [[ $fate != running || $status == 75 || -n ${signalled:-} ]] || ((starts > 1)); then
        requeue "$fate"
        exit 75
    fi
    say "the run failed: trying again on the same nodes"
done
