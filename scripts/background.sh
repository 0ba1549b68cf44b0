# shellcheck shell=bash
# Sourced by .ci/run: jobs that run beside the script, and end with it. It takes the EXIT trap.

declare -A running_jobs=()
job_logs=$(mktemp -d)

stop_jobs() {
    local job
    ((BASHPID == $$)) || return 0 # a job that is stopped as it starts may still have the trap
    for job in "${running_jobs[@]}"; do
        kill -- "-$job" 2>/dev/null || true
    done
    rm -rf "$job_logs"
}
trap stop_jobs EXIT

# start_job NAME COMMAND...: in a process group of its own, so that all of it can be stopped.
start_job() {
    set -m
    "${@:2}" </dev/null &>"$job_logs/$1" &
    running_jobs[$1]=$!
    set +m
}

# finish_job NAME: waits for it, shows its output, and returns its status.
finish_job() {
    local status=0
    wait "${running_jobs[$1]}" || status=$?
    unset "running_jobs[$1]"
    cat "$job_logs/$1"
    return $status
}

# when_idle COMMAND...: for a job. It gets a core only when nothing else wants one, so it must have no time limit.
when_idle() {
    local self=$BASHPID
    chrt --idle --pid 0 "$self" || renice 19 -p "$self" || true
    "$@"
}
