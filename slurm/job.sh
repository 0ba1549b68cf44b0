# shellcheck shell=bash
# Sourced by the scripts that start ranks: running a program under signals, and the steps that follow training.
source "${here:?}/allocation.sh"

# supervise COMMAND...: runs it in the background, since bash runs no trap while a command is in front.
supervise() {
    local status
    "$@" &
    child=$!
    [[ -z ${signalled:-} ]] || pass_signal_on USR1
    interrupted=yes
    while [[ -n $interrupted ]]; do
        interrupted='' status=0
        wait "$child" 2>/dev/null || status=$?
    done
    child=''
    return $status
}

# pass_signal_on SIGNAL: the trap for `supervise`. srun must get USR1, since it answers TERM by killing its tasks.
pass_signal_on() {
    signalled=yes interrupted=yes
    [[ -z ${child:-} ]] || kill -s "$1" "$child" 2>/dev/null || true
}

# Each task of srun. Under cgroups SLURM signals only this shell. A task that has stopped in good order reports success,
# or srun would kill those that are still on their way out.
run_as_task() {
    local status=0
    trap 'pass_signal_on USR1' USR1 INT
    trap 'pass_signal_on TERM' TERM
    supervise "$@" || status=$?
    ((status <= 128)) || echo "$1: rank $SLURM_PROCID on $SLURMD_NODENAME was killed by SIG$(kill -l $status)" >&2
    echo "task status $status"
    exit $((status == 75 ? 0 : status))
}

# run_ranks PROGRAM ARGUMENT...: returns the program's own 0, 2 or 75, as its tasks report them, and else 1.
# srun's status will not do: it is 2 for a missing file, 137 once it has killed the other tasks, and even 0 on a signal.
# Sets `printed`, the ranks' stdout. NCCL and UCX write there too, and srun's --label goes in front of each line.
# Left to itself, srun waits until the time limit for a step that SLURM will not start, or a task that does not exit.
run_ranks() {
    local word words=() srun layout output status statuses bounds=(--immediate=300 --wait=300)
    for word in "$@"; do
        # srun would start another program at a lone colon, which here is an option's value.
        if [[ $word == : ]]; then words[-1]+='=:'; else words+=("$word"); fi
    done
    lay_out_ranks && output=$(mktemp) || return 1
    supervise "${srun[@]}" --export=ALL --kill-on-bad-exit=1 "${layout[@]}" "${bounds[@]}" "${SRUN_OPTIONS[@]}" \
        "$BASH" -c "$(declare -f supervise pass_signal_on run_as_task); run_as_task \"\$@\"" \
        "$1" "${words[@]}" >"$output" || true
    printed=$(sed '/task status [0-9]*$/d' "$output")
    statuses=$(sed -n 's/.*task status \([0-9]*\)$/\1/p' "$output" | sort -u)
    rm -f "$output"
    [[ -z $printed ]] || echo "$printed"
    for status in 75 2; do
        ! grep -qx $status <<<"$statuses" || return $status
    done
    [[ $statuses == 0 ]]
}

# check_evaluation SAVE_DIR [OPTION...]: sets `result`, the file for the score.
check_evaluation() {
    read_arguments lm-eval "${@:2}"
    refuse_given "the first argument names the model, and its folder gets the score" checkpoint
    [[ ${given[json]:-1} =~ ^(1|[Tt].*)$ ]] || refuse "--json: the score is written as JSON; leave it out"
    result=${results:-$1}/evaluation.json
    [[ ${given[all_checkpoints]:-0} =~ ^(0|[Ff].*)$ ]] || result=${results:-$1}/evaluations.jsonl
    require_own "$result" "$SCORE_LINE"
}

# evaluate_run SAVE_DIR [OPTION...]: scores it as it scored itself, unless the options differ, into evaluation.json.
# The device is this job's choice, and never the run's.
evaluate_run() {
    local pair value result arguments=()
    check_evaluation "$@"
    value=$(validation_paths saved_option "$1" | sed -n 1p)
    arguments=("--data_path=${value:-$DATA/validation.h5}")
    for pair in eval_max_tokens:max_tokens layout max_length dtype; do
        value=$(saved_option "$1" "${pair%:*}")
        [[ $pair != layout ]] || ! is_given stride || continue # Windows replace the run's rows.
        [[ -z $value ]] || arguments+=("--${pair#*:}=$value")
    done
    run_ranks lm-eval --checkpoint "$1" --json "${arguments[@]}" "${@:2}" || return
    mkdir -p "${result%/*}"
    grep -o '{"loss": .*}' <<<"$printed" >"$result.partial-$$" && mv "$result.partial-$$" "$result" && return
    rm -f "$result.partial-$$"
    return 1
}
