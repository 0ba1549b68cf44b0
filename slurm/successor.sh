# shellcheck shell=bash
# Sourced by allocation.sh: this job's request as sbatch's options, and a successor that asks for the same.
# Mail and --gres-flags carry over only where `scontrol show` works. SLURM does not tell a job its --signal.

# Each pair is a field of squeue's and the option that sets it.
readonly REQUEST_FIELDS=(Name:job-name Partition:partition Account:account QOS:qos Reservation:reservation
    TimeLimit:time MinTime:time-min Deadline:deadline Nice:nice Comment:comment WCKey:wckey Licenses:licenses
    Feature:constraint Prefer:prefer ReqNodes:nodelist Contiguous:contiguous ReqSwitch:switches Wait4Switch:switch-wait
    Network:network OverSubscribe:exclusive MCSLabel:mcs-label CoreSpec:core-spec Sockets:sockets-per-node
    Cores:cores-per-socket Threads:threads-per-core MinCpus:mincpus cpus-per-task:cpus-per-task MinTmpDisk:tmp
    tres-per-node:gres tres-per-job:gpus Requeue:requeue Container:container Profile:profile)
# Each is a variable's name after SLURM_, and its option where that has another name.
readonly REQUEST_VARIABLES=(JOB_NUM_NODES:nodes NTASKS NTASKS_PER_{NODE,SOCKET,CORE,GPU} CPUS_PER_{TASK,GPU}
    GPUS_PER_{SOCKET,TASK} GPU_{BIND,FREQ} MEM_PER_NODE:mem MEM_PER_{CPU,GPU} DISTRIBUTION HINT CPU_FREQ_REQ:cpu-freq
    ARRAY_TASK_ID:array)

# add_field OPTION VALUE
add_field() {
    [[ $1:$2 != requeue:0 ]] || request+=(--no-requeue)
    [[ $1 == job-name || ! $2 =~ ^(|0|0:00|\*.*|N/A|\(null\)|NotSet)$ ]] || return 0
    case $1:$2 in
        exclusive:NO) request+=(--exclusive) ;;
        exclusive:YES) request+=(--oversubscribe) ;;
        exclusive:OK | requeue:* | cpus-per-task:1 | mincpus:1) ;;
        exclusive:*) request+=("--exclusive=${2,,}") ;;
        cpus-per-task:*) [[ -n ${SLURM_CPUS_PER_GPU:-} ]] || request+=("--$1=$2") ;; # SLURM derived it.
        contiguous:*) request+=(--contiguous) ;;
        switch-wait:*) [[ ${request[-1]} != --switches=* ]] || request[-1]+=@$2 ;;
        threads-per-core:*) [[ -n ${SLURM_HINT:-} ]] || request+=("--$1=$2") ;;
        gres:*) request+=("--gres=${2//gres[:\/]/}") ;;
        gpus:*) request+=("--gpus=${2//gres[:\/]gpu[:=]/}") ;;
        *) request+=("--$1=$2") ;;
    esac
}

# Only scontrol shows these.
add_details() {
    local details
    details=$(scontrol show job "${this_job:?}" 2>/dev/null) || return 0
    [[ $details != *GresEnforceBind=Yes* ]] || request+=(--gres-flags=enforce-binding)
    [[ $details != *GresEnforceBind=No* ]] || request+=(--gres-flags=disable-binding)
    [[ $details != *SpreadJob=Yes* ]] || request+=(--spread-job)
    [[ ! $details =~ MailUser=([^[:space:]]+)\ MailType=([A-Z0-9_,]+) ]] ||
        request+=("--mail-user=${BASH_REMATCH[1]}" "--mail-type=${BASH_REMATCH[2]}")
}

# Sets `request`. squeue puts each option's name after its value, since a value may hold any printable character and
# an older SLURM leaves out the fields that it lacks.
read_own_request() {
    local pair name value fields=()
    for pair in "${REQUEST_FIELDS[@]}"; do
        fields+=("${pair%:*}:"$'\x1f'"${pair#*:}"$'\x1e')
    done
    value=$(ask_squeue "--Format=$(IFS=, && echo "${fields[*]}")") || return
    request=(--gres=none)
    while IFS=$'\x1f' read -r -d $'\x1e' value name; do
        add_field "$name" "$value"
    done <<<"$value"
    value=$(ask_squeue '--format=%x|') || return
    add_field exclude "${value%%|*}"
    add_details
    for pair in "${REQUEST_VARIABLES[@]}"; do
        value=SLURM_${pair%:*} name=${pair#*:} name=${name,,}
        [[ -z ${!value:-} ]] || request+=("--${name//_/-}=${!value}")
    done
    [[ -n ${SLURM_MEM_PER_NODE:-}${SLURM_MEM_PER_CPU:-}${SLURM_MEM_PER_GPU:-} ]] || request+=(--mem=0)
    [[ -z ${SLURM_OVERCOMMIT:-} ]] || request+=(--overcommit)
}

# as_new_job COMMAND...: of the SBATCH_* variables, these would add to the request or hold up this job.
as_new_job() (
    forget_this_job
    unset SBATCH_{ARRAY_INX,GPUS_PER_NODE,WAIT}
    "$@"
)

# submit_successor [SBATCH_OPTION...]: it runs `successor`, asks for what this job asked, and writes to the same logs.
submit_successor() {
    local stream log seconds sweeps_jobs=/dev/null
    read_own_request || return
    for stream in 1:output 2:error; do
        log=$(readlink "/proc/$$/fd/${stream%:*}")
        [[ ! -f $log ]] || request+=("--${stream#*:}=${log//%/%%}")
    done
    # SLURM does not show a job's --signal, and the script's own would end a short job as it starts.
    seconds=$(seconds_in TimeLimit)
    [[ ${script:?} != pretrain.sh || -n ${SBATCH_SIGNAL:-} ]] || ((${seconds:-1200} >= 1200)) ||
        request+=("--signal=B:USR1@$((seconds / 4))")
    [[ -z ${LMSUITE_SWEEP:-} ]] || sweeps_jobs=${LMSUITE_SWEEP%/*}/jobs # The sweep waits for the successor too.
    as_new_job submit "${request[@]}" "$@" "--dependency=afterany:$this_job" "${successor[@]:?}" >>"$sweeps_jobs"
}
