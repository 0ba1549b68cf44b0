#!/usr/bin/env bash
# usage: [sbatch] slurm/shard.sh [LM_SHARD_OPTION...]
#
# Makes the datasets DATA/train.h5, which is shuffled, and DATA/validation.h5 from tokenize.sh's files. One that is
# done is skipped, and the options go to both. Without sbatch it submits itself, with the site file's CPU_JOB.
#SBATCH --job-name=shard --output=%x-%j.log --cpus-per-task=2 --mem=4G --time=04:00:00
here=$(dirname "$(realpath "$0")") script=shard.sh
# sbatch runs a copy of this file. Under --chdir, squeue puts the original's relative path in the wrong folder.
[[ $0 != */slurm_script ]] || here=${LMSUITE_SLURM:-$(squeue -hj "$SLURM_JOB_ID" -o %o | sed -n '1s,/[^/]*\.sh\b.*,,p')}
[[ -e ${here:=slurm}/common.sh ]] || here=${SLURM_SUBMIT_DIR:-.}/${here#"$PWD"/}
set -euo pipefail
source "$here/common.sh"

require_programs
find_token_folder
submit_unless_in_job cpus "$@"

for split in validation train; do
    if is_sharded $split; then
        say "$DATA/$split.h5 is done"
        continue
    fi
    list_raw_files $split
    inputs=() shuffle=true
    for file in "${raw_files[@]}"; do
        is_tokenized "$file" || refuse "$file: is not tokenized yet; run $(quoted "$LMSUITE_SLURM/tokenize.sh")"
        inputs+=("$token_file")
    done
    [[ $split == train ]] || shuffle=false
    dataset_sources $split >"$DATA/$split.sources"
    lm-shard --output "$DATA/$split.h5" --shuffle $shuffle "$@" "${inputs[@]}"
done
