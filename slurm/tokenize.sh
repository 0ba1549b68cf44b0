#!/usr/bin/env bash
# usage: [sbatch [--array=0-N]] slurm/tokenize.sh
#
# Tokenizes download.sh's files into DATA/tokens-ID, as a job array whose tasks share out the files. Files that are
# done are skipped. Without sbatch it submits itself, with the site file's CPU_JOB.
#SBATCH --job-name=tokenize --output=%x-%A_%a.log --array=0-7 --time=02:00:00 --requeue --open-mode=append
here=$(dirname "$(realpath "$0")") script=tokenize.sh
# sbatch runs a copy of this file. Under --chdir, squeue puts the original's relative path in the wrong folder.
[[ $0 != */slurm_script ]] || here=${LMSUITE_SLURM:-$(squeue -hj "$SLURM_JOB_ID" -o %o | sed -n '1s,/[^/]*\.sh\b.*,,p')}
[[ -e ${here:=slurm}/common.sh ]] || here=${SLURM_SUBMIT_DIR:-.}/${here#"$PWD"/}
set -euo pipefail
source "$here/common.sh"
source "$here/allocation.sh"

(($# == 0)) || refuse "takes no arguments; see --help"
require_programs
find_token_folder
require_cached_tokenizer
submit_unless_in_job cpus
complete_cpu_request

list_raw_files
exec lm-tokenize --divide --tokenizer "$TOKENIZER" --text_field="$TEXT_FIELD" --output "$TOKENS" "${raw_files[@]}"
