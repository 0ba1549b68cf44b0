#!/usr/bin/env bash
# usage: slurm/sweep.sh [--recipes A,B] [--lrs X,Y] [--seeds M,N] [--tune] [--local] [OPTION...]
#
# Submits a study as a job array with one pretrain.sh for each run, and prints its id. A small job follows the array. It
# submits the next round of a tuning, or writes the table and the figures. A run's folder is like
# RUNS/galore_60m-lr0.01-seed1. Run it again to list the finished runs' scores and submit the rest.
#   --recipes   names or files (default: the site file's RECIPE)
#   --lrs       values of each method's main learning rate (default: its own)
#   --seeds     seeds (default: lm-train's)
#   --tune      searches for the best learning rate, and then runs the other seeds
#   --local     trains on this machine's GPUs or cores, without SLURM
#   --at_once   the most runs at a time
#   --dry_run   shows what it would submit
# It takes all options of lm-sweep, such as --method, --vary and --study: see lm-sweep --help. Others go to every run.
#SBATCH --job-name=sweep --output=%x-%A_%a.log
#SBATCH --time=04:00:00 --signal=B:USR1@300 --requeue --open-mode=append
here=$(dirname "$(realpath "$0")") script=sweep.sh
# sbatch runs a copy of this file. Under --chdir, squeue puts the original's relative path in the wrong folder.
[[ $0 != */slurm_script ]] || here=${LMSUITE_SLURM:-$(squeue -hj "$SLURM_JOB_ID" -o %o | sed -n '1s,/[^/]*\.sh\b.*,,p')}
[[ -e ${here:=slurm}/common.sh ]] || here=${SLURM_SUBMIT_DIR:-.}/${here#"$PWD"/}
set -euo pipefail
source "$here/common.sh"

is_on() {
    [[ ${given[$1]:-0} =~ ^(1|[Tt].*)$ ]]
}

# Reads the next record of lm-sweep --list_runs, and sets `state`, `folder` and `run`, pretrain.sh's arguments.
read_run() {
    local count
    IFS= read -rd '' state && IFS= read -rd '' folder && read -rd '' count && mapfile -td '' -n "$count" run
}

# queued FILE: prints those of the file's jobs that have not ended.
queued() (
    unset "${!SQUEUE_@}"
    [[ ! -s $1 ]] || squeue --me --all --noheader --format=%F | grep -Fxf "$1" | sort -u || true
)

# follow JOB...: runs this command again once those have ended, in whatever way.
follow() {
    local jobs
    jobs=$(IFS=: && echo "$*")
    request_for_cpus sweep.sh
    request=(--output=%x-%j.log --time=00:30:00 "${request[@]}")
    submit_request "--dependency=afterany:$jobs" "$self" "${arguments[@]}" >"$record/follower" && return
    say "warning: no job follows the runs; once they have ended, run the same command to go on"
}

# A task that could not be requeued has a successor, for which the job that followed the array has not waited.
leave_if_queued() {
    local jobs follower
    mapfile -t jobs < <(queued "$record/jobs")
    [[ ${#jobs[@]} != 0 && -z $dry_run ]] || return 0
    say "the study's runs are still in the queue, as job ${jobs[*]}"
    follower=$(queued "$record/follower")
    [[ -n $follower && $follower != "$follower_id" ]] || follow "${jobs[@]}"
    printf '%s\n' "${jobs[@]}"
    exit
}

# Sets `tasks`, the numbers of the runs that are due. A run that the last round left unfinished was cancelled or has
# failed, and only its user may start it again.
find_tasks() {
    local task
    local -A tried=()
    [[ -z $follower_id ]] || while read_run; do tried[$folder]=yes; done <"$record/last"
    tasks=''
    for ((task = 0; ; task++)); do
        read_run <&3 || return 0
        plan_run "${run[@]}"
        require_run_data
        if [[ $state == diverged ]]; then
            say "diverged: $save_dir"
        elif is_finished; then
            say_finished
        elif [[ -n ${tried[$folder]:-} ]]; then
            die "$save_dir: was cancelled or has failed, so the study stops; see its task's log, then run the same command"
        else
            say "task $task is $save_dir" && tasks+=,$task
        fi
    done 3<"$plan"
}

# The tasks read their runs from a file, since the list changes as runs end. It is made by the call that reserves their
# folders, and differs from the plan if another sweep has taken a name meanwhile.
submit_round() {
    local job
    if [[ -z $dry_run ]]; then
        mkdir -p "$record" && LMSUITE_SWEEP=$(mktemp "$record/runs-XXXXXX") || exit
        lm-sweep "${site[@]}" --list_runs "${arguments[@]}" >"$LMSUITE_SWEEP"
        cmp -s "$plan" "$LMSUITE_SWEEP" || { cp "$LMSUITE_SWEEP" "$plan" && find_tasks; }
        [[ -n $tasks ]] || return 0
        ln -sf "${LMSUITE_SWEEP##*/}" "$record/last"
    fi
    job=$(submit_request "--array=${tasks#,}${at_once:+%$at_once}" "$self" "${arguments[@]}")
    echo "$job"
    [[ -z $dry_run ]] || return 0
    echo "$job" >"$record/jobs"
    follow "$job"
}

if [[ $0 == */slurm_script && -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    [[ -n ${LMSUITE_SWEEP:-} ]] || refuse "a sweep makes its own array; run this without sbatch"
    for ((task = 0; task <= SLURM_ARRAY_TASK_ID; task++)); do
        read_run || refuse "$LMSUITE_SWEEP: has no task $SLURM_ARRAY_TASK_ID; run the sweep again"
    done <"$LMSUITE_SWEEP"
    exec "$LMSUITE_SLURM/pretrain.sh" "${run[@]}"
fi

require_programs
command -v lm-sweep >/dev/null || refuse "lm-sweep is not in ${BIN:-PATH}; build or install all of lmsuite"
read_arguments lm-sweep "$@"
arguments=("$@") at_once=${given[at_once]:-} dry_run='' follower_id='' first_options=''
[[ -z $at_once ]] || require_count --at_once "$at_once"
! is_on dry_run || dry_run=yes
for word in "${TRAIN_OPTIONS[@]}"; do first_options+=" '${word//\'/\'\\\'\'}'"; done
site=("--runs=$RUNS" "--default_recipe=$RECIPE" "--default_data=$DATA" "--first_options=$first_options")
if is_on local || is_on report_only; then exec lm-sweep "${site[@]}" "$@"; fi

[[ $0 != */slurm_script || -z ${LMSUITE_SWEEP:-} ]] || follower_id=$SLURM_JOB_ID
trap : USR1 # The warning before the time limit is meant for the array's tasks.
refuse_own_gpus
forget_this_job
request_for_gpus
! is_asked array || refuse "--array: a sweep makes its own; leave it out of GPU_JOB, and give --at_once for a limit"
site+=("--run_ranks=$ranks")
record=$RUNS/.sweeps/$(printf '%s\0' "$@" | sha256sum | cut -c 1-16) plan=$(mktemp)
export LMSUITE_SWEEP=$record/last
trap 'rm -f "$plan"' EXIT

leave_if_queued
lm-sweep "${site[@]}" --list_runs "$@" --dry_run >"$plan"
find_tasks
if [[ -n $tasks ]]; then
    leave_if_queued
    submit_round
elif [[ -z $dry_run ]]; then
    lm-sweep "${site[@]}" --report_only "$@" >&2 # The standard output is for the ids of jobs.
fi
