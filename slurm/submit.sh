# shellcheck shell=bash
# Sourced by common.sh: the request that the site file makes of sbatch, and submitting it.
#
# No #SBATCH line names GPUs, tasks, cores or memory, since sbatch refuses or overrules a user's other way to name the
# same thing. These defaults are added here, or by the job itself, and only where nothing was stated.
declare -rA DEFAULT_CORES=([pretrain.sh]=4 [evaluate.sh]=4 [tokenize.sh]=8 [shard.sh]=2 [convert.sh]=1 [sweep.sh]=1)
declare -rA DEFAULT_MIB=([tokenize.sh]=4096 [shard.sh]=4096 [convert.sh]=8192 [sweep.sh]=2048)

# Each has its long name, its letter and its variable. sbatch takes a name's prefix, so shorter names come first.
readonly SBATCH_OPTIONS=(nodes:N: ntasks:n: ntasks-per-node:: ntasks-per-gpu:: gres::GRES gpus:G:GPUS
    gpus-per-node::GPUS_PER_NODE gpus-per-socket::GPUS_PER_SOCKET gpus-per-task::GPUS_PER_TASK cpus-per-task:c:
    cpus-per-gpu::CPUS_PER_GPU mem::MEM_PER_NODE mem-per-cpu::MEM_PER_CPU mem-per-gpu::MEM_PER_GPU
    dependency:d: array:a:ARRAY_INX signal::SIGNAL)
declare -A asked=()

# read_sbatch_options WORD...: sets `asked`, by long name, from these words and the SBATCH_* variables.
read_sbatch_options() {
    local row name letter variable word
    asked=()
    for row in "${SBATCH_OPTIONS[@]}"; do
        variable=SBATCH_${row##*:}
        [[ -z ${!variable:-} ]] || asked[${row%%:*}]=${!variable}
    done
    while (($# > 0)); do
        word=$1 && shift
        for row in "${SBATCH_OPTIONS[@]}"; do
            name=${row%%:*} letter=${row#*:} letter=${letter%:*}
            if [[ $word == --?* && --$name == "${word%%=*}"* ]]; then
                [[ $word == *=* ]] && asked[$name]=${word#*=} || asked[$name]=${1:-}
            elif [[ -n $letter && $word == -"$letter"* ]]; then
                [[ $word == -??* ]] && asked[$name]=${word:2} || asked[$name]=${1:-}
            else
                continue
            fi
            break
        done
    done
}

# is_asked NAME...: whether any of these options is.
is_asked() {
    local name
    for name in "$@"; do
        [[ -z ${asked[$name]:-} ]] || return 0
    done
    return 1
}

# count_gpus GRES [GPUS]: prints the GPUs in a list like gpu:a100:2,tmpfs:1G, and in one of --gpus' like a100:2.
count_gpus() {
    local item items count=0
    IFS=, read -ra items <<<"$1${2:+,gpu:${2//,/,gpu:}}"
    for item in "${items[@]}"; do
        [[ $item =~ ^(gres[:/])?gpu($|[:=]) ]] || continue
        [[ $item =~ [:=]([0-9]+)$ ]] && count=$((count + 10#${BASH_REMATCH[1]})) || count=$((count + 1))
    done
    echo $count
}

# Sets `request`, sbatch's options for a job with ranks, and `ranks`. NODES and RANKS_PER_NODE at their default of 1 give
# way to any count in GPU_JOB.
request_for_gpus() {
    local nodes per_node tasks gpus gpus_per_node default_gpus=() cores=cpus-per-task
    read_sbatch_options "${GPU_JOB[@]}"
    nodes=${asked[nodes]:-$NODES} per_node=${asked[ntasks-per-node]:-} tasks=${asked[ntasks]:-} request=()
    [[ ${nodes%%-*}$per_node$tasks =~ ^[0-9]+$ ]] || refuse "GPU_JOB: a count of nodes or tasks is not a whole number"
    gpus=$(count_gpus '' "${asked[gpus]:-}") gpus_per_node=$(count_gpus "${asked[gres]:-}" "${asked[gpus-per-node]:-}")
    { ((NODES == 1)) && is_asked ntasks gpus; } || request+=("--nodes=$NODES")

    if is_asked ntasks-per-node ntasks-per-gpu; then
        :
    elif ((RANKS_PER_NODE > 1)) || ! { is_asked ntasks gpus-per-socket || ((gpus + gpus_per_node > 0)); }; then
        per_node=$RANKS_PER_NODE request+=("--ntasks-per-node=$per_node")
    elif is_asked ntasks gpus-per-task; then
        :
    elif ((gpus > 0)); then
        request+=("--ntasks=$gpus")
    elif ((gpus_per_node > 0)); then
        per_node=$gpus_per_node request+=("--ntasks-per-node=$per_node")
    fi

    if is_asked gpus gpus-per-{node,socket,task} || [[ ,${asked[gres]:-} =~ ,(gpu($|[:,])|[Nn][Oo][Nn][Ee]$) ]]; then
        :
    elif [[ -n $per_node || -z $tasks ]]; then
        default_gpus=("--gres=gpu:${per_node:-$RANKS_PER_NODE}${asked[gres]:+,${asked[gres]}}")
    elif ! is_asked ntasks-per-gpu; then
        gpus=$tasks default_gpus=("--gpus=$tasks")
    fi

    nodes=${nodes%%-*} per_node=${per_node:-0}
    ((gpus > 0)) || gpus=$((nodes * gpus_per_node))
    ranks=${tasks:-$((per_node ? nodes * per_node : gpus ? gpus : nodes * RANKS_PER_NODE))}
    # Cores follow tasks, which SLURM spreads over the nodes without regard to the GPUs.
    { ((per_node == 0 && gpus == ranks)) || is_asked gpus-per-socket; } && cores='cpus-per-gpu'
    is_asked cpus-per-task cpus-per-gpu || request+=("--$cores=${DEFAULT_CORES[pretrain.sh]}")
    request+=("${GPU_JOB[@]}" "${default_gpus[@]}")
}

# request_for_cpus SCRIPT: sets `request`.
request_for_cpus() {
    read_sbatch_options "${CPU_JOB[@]}"
    request=()
    is_asked cpus-per-{task,gpu} ntasks{,-per-node} || request+=("--cpus-per-task=${DEFAULT_CORES[$1]}")
    is_asked mem{,-per-cpu,-per-gpu} || request+=("--mem=${DEFAULT_MIB[$1]}M")
    request+=("${CPU_JOB[@]}")
}

# sbatch passes every variable on, and SLURM replaces only those that the new job sets. srun there would take the rest
# for options, and fail on this job's CPU binding or memory. What names the cluster or the site's MPI stays.
forget_this_job() {
    local name
    [[ -n ${SLURM_JOB_ID:-} ]] || return 0
    for name in "${!SLURM_@}" "${!SLURMD_@}" "${!PMI_@}" "${!PMIX_@}"; do
        [[ $name =~ ^(SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|MPI_TYPE)|PMIX_MCA_.*)$ ]] || unset "$name"
    done
}

# pipeline.sh and sweep.sh only submit, so GPUs that sbatch's command line gave them would never reach a run.
refuse_own_gpus() {
    local name variable
    [[ $0 == */slurm_script && -n ${SLURM_GPUS_ON_NODE:-} ]] || return 0
    for name in GRES GPUS GPUS_PER_{NODE,TASK}; do
        variable=SBATCH_$name
        [[ -z ${!variable:-} ]] || return 0
    done
    read_sbatch_options "${GPU_JOB[@]}"
    ((RANKS_PER_NODE > 1)) || is_asked gres gpus gpus-per-{node,socket,task} ||
        refuse "sbatch's options do not reach the jobs that this one submits; ask for their GPUs in the site file's" \
            "GPU_JOB, and run this without sbatch"
}

# submit SBATCH_ARGUMENT...: prints the job's id. With dry_run set, it shows the command and prints a placeholder.
submit() {
    local id command=(sbatch --parsable --export=ALL "$@")
    if [[ -n ${dry_run:-} ]]; then
        say "would run: $(quoted "${command[@]}")"
        echo JOB
    else
        command -v sbatch >/dev/null || refuse "sbatch is not on PATH; run this on a login node"
        id=$("${command[@]}") || die "sbatch refused the job; see GPU_JOB and CPU_JOB in the site file"
        say "submitted job ${id%%;*}: $(quoted "${command[@]}")"
        echo "${id%%;*}"
    fi
}

# submit_request SBATCH_ARGUMENT...: SLURM does not tell a job its --signal, so a successor inherits it as a variable.
submit_request() (
    ! is_asked signal || export SBATCH_SIGNAL=${asked[signal]}
    submit "${request[@]}" "$@"
)

# submit_unless_in_job cpus|gpus ARGUMENT...: started by hand, a job's script submits itself.
submit_unless_in_job() {
    [[ -z ${SLURM_JOB_ID:-} ]] || return 0
    "request_for_$1" "${script:?}"
    submit_request "${self:?}" "${@:2}"
    exit
}
