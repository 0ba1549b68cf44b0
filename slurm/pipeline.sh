#!/usr/bin/env bash
# usage: slurm/pipeline.sh [--dry_run] [--data_only] [LM_TRAIN_OPTION...]
#
# Takes C4, or the site file's DATASET, to an exported model. It runs download.sh here, then submits tokenize.sh,
# shard.sh and pretrain.sh, each to start when the one before has succeeded; pretrain.sh evaluates and converts.
# Finished steps are skipped, so run it again after a failure. It prints the ids of its jobs.
#   --dry_run     shows what it would do, and changes nothing
#   --data_only   stops after shard.sh
# Other arguments go to pretrain.sh.
#SBATCH --job-name=pipeline --output=%x-%j.log
here=$(dirname "$(realpath "$0")") script=pipeline.sh
# sbatch runs a copy of this file. Under --chdir, squeue puts the original's relative path in the wrong folder.
[[ $0 != */slurm_script ]] || here=${LMSUITE_SLURM:-$(squeue -hj "$SLURM_JOB_ID" -o %o | sed -n '1s,/[^/]*\.sh\b.*,,p')}
[[ -e ${here:=slurm}/common.sh ]] || here=${SLURM_SUBMIT_DIR:-.}/${here#"$PWD"/}
set -euo pipefail
source "$here/common.sh"

# chain cpus|gpus SCRIPT ARGUMENT...: a failure cancels the later jobs, which would otherwise wait for ever.
chain() {
    local order=()
    "request_for_$1" "$2"
    [[ -z $job ]] ||
        order=("--dependency=afterok:$job${asked[dependency]:+,${asked[dependency]}}" --kill-on-invalid-dep=yes)
    job=$(submit_request "${order[@]}" "$LMSUITE_SLURM/$2" "${@:3}")
    [[ -n $dry_run ]] || echo "$job"
}

all_tokenized() {
    local file
    list_raw_files
    for file in "${raw_files[@]}"; do
        is_tokenized "$file" || return
    done
}

# warn_if_few COUNT: download.sh's options or a link may have chosen a smaller subset on purpose.
warn_if_few() {
    local on_hub=$TRAIN_FILES
    [[ -z $DATASET ]] || on_hub=$(sed -n 's/^files: //p' "$DATA/downloaded" 2>/dev/null) || true
    (($1 >= TRAIN_FILES || $1 >= ${on_hub:-0})) ||
        say "warning: $DATA has $1 of ${DATASET:-C4}'s training files, not TRAIN_FILES=$TRAIN_FILES." \
            "To train on more, run $(quoted "$LMSUITE_SLURM/download.sh") first"
}

prepare_data() {
    require_same_dataset
    if is_downloaded; then
        say "$RAW and the tokenizer are there"
        list_raw_files train
        warn_if_few ${#raw_files[@]}
    elif list_raw_files train && [[ ${#raw_files[@]} == 0 && -e $DATA/train.h5 && -e $DATA/validation.h5 ]]; then
        say "the datasets in $DATA are done"
        [[ ! -e $DATA/train.sources ]] ||
            warn_if_few "$(grep -cvE '^(tokens-|dataset: |options: )' "$DATA/train.sources")"
        return
    elif require_cached_tokenizer && [[ -n $dry_run ]]; then
        say "would run: $(quoted "$LMSUITE_SLURM/download.sh")"
        chain cpus tokenize.sh
        chain cpus shard.sh
        return
    else
        "$LMSUITE_SLURM/download.sh"
    fi
    find_token_folder
    local split missing=''
    for split in train validation; do
        is_sharded $split || missing=yes
    done
    [[ -n $missing ]] || { say "the datasets in $DATA are done" && return; }
    if all_tokenized; then
        say "the token files in $TOKENS are done"
    else
        require_cached_tokenizer
        chain cpus tokenize.sh
    fi
    chain cpus shard.sh
}

job='' dry_run='' data_only='' arguments=()
for word in "$@"; do
    case $word in
        --dry[-_]run) dry_run=yes ;;
        --data[-_]only) data_only=yes ;;
        *) arguments+=("$word") ;;
    esac
done
refuse_own_gpus
forget_this_job
require_programs
request_for_gpus
plan_run "${arguments[@]}"
[[ -z $data_only || -n ${uses_site_data:-} ]] || refuse "--data_only: the run has its own --data_path; leave one out"

[[ -z ${uses_site_data:-} ]] || prepare_data
[[ -z $data_only ]] || exit 0
if [[ -z $job ]] && is_finished; then say_finished; else chain gpus pretrain.sh "${arguments[@]}"; fi
