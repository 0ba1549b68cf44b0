#!/usr/bin/env bash
# usage: [sbatch] slurm/shard.sh [LM_SHARD_OPTION...]
#
# Makes the datasets DATA/train.h5, which is shuffled, and DATA/validation.h5 from tokenize.sh's files. One that is
# done is skipped, and the options go to both. A DATASET's validation.h5 is a thousandth of its tokens, unless
# --val_share or --val_tokens is given. Without sbatch it submits itself, with the site file's CPU_JOB.
#SBATCH --job-name=shard --output=%x-%j.log --time=04:00:00 --requeue --open-mode=append
here=$(dirname "$(realpath "$0")") script=shard.sh
# sbatch runs a copy of this file. Under --chdir, squeue puts the original's relative path in the wrong folder.
[[ $0 != */slurm_script ]] || here=${LMSUITE_SLURM:-$(squeue -hj "$SLURM_JOB_ID" -o %o | sed -n '1s,/[^/]*\.sh\b.*,,p')}
[[ -e ${here:=slurm}/common.sh ]] || here=${SLURM_SUBMIT_DIR:-.}/${here#"$PWD"/}
set -euo pipefail
source "$here/common.sh"
source "$here/allocation.sh"

# Prints the options that shape a dataset as a line for its .sources, or nothing if there are none.
shaping_options() {
    local name
    for name in "${!given[@]}"; do
        [[ $name =~ ^(memory|json)$ ]] || quoted "--$name=${given[$name]}"
    done | LC_ALL=C sort | paste -sd ' ' | sed '/^$/d; s/^/options: /'
}

# list_inputs SPLIT: sets `inputs`, its token files.
list_inputs() {
    local file
    list_raw_files "$1"
    inputs=()
    for file in "${raw_files[@]}"; do
        is_tokenized "$file" || refuse "$file: is not tokenized yet; run $(quoted "$LMSUITE_SLURM/tokenize.sh")"
        inputs+=("$token_file")
    done
}

print_sources() {
    dataset_sources "$1" && printf %s "${shaping:+$shaping$'\n'}"
}

# One command makes both splits. If one of them is left from before, it comes out the same only under the same options.
shard_with_held_out_split() {
    local split
    is_sharded train && is_sharded validation && say "the datasets in $DATA are done" && return
    list_inputs train
    for split in train validation; do
        [[ ! -e $DATA/$split.h5 ]] || print_sources $split | cmp -s - "$DATA/$split.sources" ||
            refuse "$DATA/$split.h5: was made in another way, and both splits must be made together; remove it and" \
                "$split-*.bin once its runs have ended, or set another DATA"
    done
    for split in train validation; do print_sources $split >"$DATA/$split.sources"; done
    is_given val_share val_tokens || set -- --val_share 0.001 "$@"
    lm-shard --output "$DATA/train.h5" --val_output "$DATA/validation.h5" "$@" "${inputs[@]}"
}

require_programs
read_arguments lm-shard "$@"
refuse_given "the datasets are DATA/train.h5 and DATA/validation.h5; set DATA, or run lm-shard itself" output val_output
((${#operands[@]} == 0)) || refuse "'${operands[0]}': the inputs are tokenize.sh's files; run lm-shard itself for others"
find_token_folder
shaping=$(shaping_options)
for split in validation train; do
    if is_sharded $split; then
        [[ -z $shaping ]] || grep -qsxF "$shaping" "$DATA/$split.sources" ||
            refuse "$DATA/$split.h5: was made without these options; remove it and $split-*.bin once its runs" \
                "have ended, or set another DATA"
    else
        require_own "$DATA/$split.sources" '^tokens-'
    fi
done
submit_unless_in_job cpus "$@"
complete_cpu_request

if [[ -n $DATASET ]]; then
    shard_with_held_out_split "$@"
    exit
fi
for split in validation train; do
    if is_sharded $split; then
        say "$DATA/$split.h5 is done"
        continue
    fi
    list_inputs $split
    shuffle=true
    [[ $split == train ]] || shuffle=false
    print_sources $split >"$DATA/$split.sources"
    lm-shard --output "$DATA/$split.h5" --shuffle $shuffle "$@" "${inputs[@]}"
done
