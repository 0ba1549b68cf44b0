# shellcheck shell=bash
# Sourced by every script, which sets `here` to this folder and `script` to its own name: messages, the site's settings,
# and the state of a run.

LMSUITE_SLURM=$(realpath "${here:?}")
export LMSUITE_SLURM
self=$LMSUITE_SLURM/${script:?}
source "$here/arguments.sh"
source "$here/data.sh"
source "$here/submit.sh"

# A log whose quota is full must not end the job.
say() {
    printf '%s: %s\n' "$script" "$*" >&2 || true
}

die() {
    say "error: $*"
    exit 1
}

refuse() {
    say "error: $*"
    exit 2
}

# Prints the words as a line that can be typed.
quoted() {
    local word words=()
    for word in "$@"; do
        [[ $word =~ ^[-[:alnum:]_./:,=%@+]+$ ]] && words+=("$word") || words+=("${word@Q}")
    done
    printf '%s\n' "${words[*]}"
}

# require_own FILE PATTERN: a script replaces a file only if it is empty, or its first line is as the script writes it.
require_own() {
    [[ -s $1 ]] || return 0
    [[ -f $1 && $(head -c 4096 "$1" | tr -d '\0' | sed -n 1p) =~ $2 ]] ||
        refuse "$1: was not written by these scripts, and would be replaced; move it away"
}

# require_count NAME VALUE [MOST]
require_count() {
    [[ $2 =~ ^[1-9][0-9]{0,8}$ ]] && (($2 <= ${3:-$2})) && return
    refuse "$1: '$2' is not a whole number from 1${3:+ to $3}"
}

# Site files call programs such as `module`, which read unset variables. Windows' editors add a mark and CRs.
read_site_file() {
    local site_file=$1 site_text site_error
    [[ -f $site_file && -r $site_file ]] || refuse "$site_file: cannot be read; correct LMSUITE_SITE"
    site_text=$(sed $'1s/^\xef\xbb\xbf//; s/\r$//; s/\r/\\n/g' "$site_file")
    site_error=$("$BASH" -n 2>&1 <<<"$site_text") || refuse "$site_file:$(sed -n '1s/^[^:]*://p' <<<"$site_error")"
    set +eu
    trap 'refuse "$site_file: line $LINENO failed: $BASH_COMMAND; a setting is NAME=VALUE, with no space around ="' ERR
    # shellcheck source=site.sh
    source <(printf '%s\ntrue\n' "$site_text")
    trap - ERR
    set -eu
}

read_settings() {
    local name
    DATASET='' TEXT_FIELD=text # A site.sh that was edited before these settings came lacks them.
    read_site_file "$LMSUITE_SLURM/site.sh"
    [[ -z ${LMSUITE_SITE:-} ]] || read_site_file "$LMSUITE_SITE"
    for name in TRAIN_FILES VALIDATION_FILES STARTS_WITHOUT_PROGRESS NODES RANKS_PER_NODE; do
        require_count "the site file's $name" "${!name}"
    done
    [[ -n $DATA && -n $RUNS ]] || refuse "the site file's DATA or RUNS is empty; name a folder"
    for name in GPU_JOB CPU_JOB SRUN_OPTIONS TRAIN_OPTIONS; do
        [[ ! ${!name:-} =~ ^-[^[:space:]]*[[:space:]]+- ]] ||
            refuse "the site file's $name has several options in one word; write $name=(${!name})"
    done
    as_path BIN DATA RUNS TOKENIZER
    for name in "$LMSUITE_SLURM/../build/bin" "$LMSUITE_SLURM/../../../bin"; do
        [[ -n $BIN || ! -x $name/lm-train ]] || BIN=$(realpath "$name")
    done
    [[ -z $BIN ]] || PATH=$(realpath -m "$BIN"):$PATH
    locate_raw_text
    TOKENIZER=${TOKENIZER:-$DATA/t5-base}
}

require_programs() {
    [[ -x $BIN/lm-train ]] || { [[ -z $BIN ]] && command -v lm-train >/dev/null; } ||
        refuse "lm-train is not in ${BIN:-PATH}; build lmsuite, or set BIN in the site file"
}

# A run

readonly SCORE_LINE='^\{"loss": .*"perplexity": .*\}$'

# option NAME: prints a value of `options`, a list's items on a line each, or nothing for null. printf's %b knows all of
# JSON's escapes but \".
option() {
    local value
    value=$(sed -n "/^  \"$1\": \[\$/,/^  ]/{s/^    //p; d}; s/^  \"$1\": //p" <<<"$options" |
        sed 's/,$//; /^null$/d; s/^"\(.*\)"$/\1/')
    printf '%b\n' "${value//\\\"/\"}"
}

# saved_option SAVE_DIR NAME: other members of settings.json have keys of the same names.
saved_option() {
    options=$(sed -n '/^  "options": {/,/^  }/s/^    /  /p' "$1/settings.json" 2>/dev/null) option "$2"
}

# validation_paths option | saved_option SAVE_DIR: prints each validation set's path. The first is that of eval_loss.
validation_paths() {
    { "$@" val_data_path && "$@" val_set | sed 's/^[^=]*=//'; } | sed '/^$/d'
}

# lm-train would resume what is in the folder, so one that the scripts name must not hold a run from other weights.
require_same_weights() {
    local weights saved
    [[ -e $save_dir/settings.json ]] || return 0
    weights=$(option init_from)$(option continue_from)
    saved=$(saved_option "$save_dir" init_from)$(saved_option "$save_dir" continue_from)
    [[ $weights == "$saved" || $weights -ef $saved ]] ||
        refuse "$save_dir: holds a run from ${saved:-random weights}, not ${weights:-random weights}; move it, or" \
            "set another RUNS"
}

# Sets `name` and `naming_option`: the file or recipe that the first such option among those given names.
find_model_name() {
    local i
    name='' naming_option=recipe
    for i in "${!given_names[@]}"; do
        [[ ! ${given_names[i]} =~ ^(recipe|config|training_config|model_config)$ ]] ||
            { name=${given_values[i]} naming_option=${given_names[i]} && return; }
    done
}

# plan_run ARGUMENT...: sets `train`, lm-train's whole command, `options`, what it makes of them on `ranks` ranks, and
# `save_dir`. The site's recipe and paths only fill gaps, since a --config file may hold them too.
plan_run() {
    local name naming_option weights
    read_arguments lm-train "$@"
    find_model_name
    train=(lm-train "${TRAIN_OPTIONS[@]}" "$@")
    [[ -n $name ]] || is_given init_from continue_from || name=$RECIPE train=(lm-train --recipe "$RECIPE" "${train[@]:1}")
    read_arguments "${train[@]}"
    refuse_given "trains nothing; give it to lm-train itself" plan ranks json print_options self_test list_{methods,recipes}
    options=$("${train[@]}" --print_options --plan --ranks "${ranks:?}") || exit
    [[ $options == '{'* ]] || refuse "lm-train takes these arguments for a question; give it to lm-train itself"
    if [[ -z $(option data_path) ]]; then
        train+=(--data_path "$DATA/train.h5")
        [[ -n $(option val_data_path) ]] || train+=(--val_data_path "$DATA/validation.h5")
        uses_site_data=yes
    fi
    save_dir=$(option save_dir)
    if [[ -z $save_dir ]]; then
        [[ -z $name || $naming_option == config || ${given[$naming_option]} == "$name" ]] ||
            refuse "--$naming_option: is both $name and ${given[$naming_option]}, and names the run's folder; give" \
                "one, or a --save_dir"
        weights=$(option init_from)$(option continue_from) name=$(basename -- "$name" .json)
        [[ $naming_option != training_config ]] || name=${name%.y*ml}
        [[ ! $weights =~ ([^/]+)/+(export|model_[0-9]+)/*$ ]] || weights=${BASH_REMATCH[1]}-${BASH_REMATCH[2]}
        save_dir=$RUNS/$name${weights:+${name:+-}from-$(basename -- "$weights")}
        train+=(--save_dir "$save_dir")
        require_same_weights
    fi
    as_path save_dir
    require_own "$save_dir/finished" '^lm-train '
    require_own "$save_dir/evaluation.json" "$SCORE_LINE"
}

# require_model TEXT ADVICE: sets `results`, the folder for what is made of this model. Nothing is written into Hugging
# Face's cache, so a model there has a folder in RUNS. lm-train --plan finds a model without reading its weights.
require_model() {
    local message=''
    results=$1
    if is_hub_name "$1"; then
        message=$(lm-train --plan --init_from "$1" --total_batch_size 1 --num_training_steps 1 2>&1 >/dev/null) || true
        [[ $message == *"hf download"* || $message == *"no such folder"* ]] ||
            results=$RUNS/${1//\//--} message=cached
    elif [[ -d $1 && $(realpath -- "$1") =~ /models--([^/]+)/snapshots/([^/]+)$ ]]; then
        results=$RUNS/${BASH_REMATCH[1]}@${BASH_REMATCH[2]}
    fi
    [[ -d $1 || $message == cached ]] || refuse "'$1' is not a folder; name $2${message:+ (${message##*error: })}"
}

# Prints the command, the options that its recipe and config give, and the size and time of the files that it reads.
describe_run() {
    local files=("$(option model_config)" "$(option data_path)")
    mapfile -t -O 2 files < <(validation_paths option)
    [[ -z ${uses_site_data:-} ]] || files+=("$DATA"/{train,validation}.h5)
    quoted "${train[@]}"
    echo "$options"
    stat -L -c '%n %s %.9Y' -- "${files[@]}" 2>/dev/null || true
}

# Prints the step at which the folder's run is to end, which another command may have raised.
describe_end() {
    grep -s '^  "last_update": ' "$save_dir/settings.json" || true
}

# pretrain.sh leaves both descriptions in `finished`. After any change, it is for lm-train to judge the folder.
is_finished() {
    [[ -e $save_dir/export/config.json ]] && cmp -s <(describe_run && describe_end) "$save_dir/finished"
}

say_finished() {
    local score=''
    [[ ! -e $save_dir/evaluation.json ]] || score=", with $(<"$save_dir/evaluation.json")"
    say "finished: $save_dir/export$score"
}

# shellcheck disable=SC2034 # evaluate.sh, convert.sh and job.sh read it.
results=''
show_help_if_asked "$@"
read_settings
