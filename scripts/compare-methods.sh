#!/usr/bin/env bash
# usage: scripts/compare-methods.sh C4_FOLDER OUTPUT_FOLDER
#
# Trains the demo's model on C4 with six methods, and compares them: the picture in the README.
# lm-sweep tunes each method of compare-methods.json, and then runs a second seed. Running it again resumes.
# It prints the table, and writes comparison.svg, comparison.html, table.tex, curves.csv and figures/ in OUTPUT_FOLDER.
#
#   LMSUITE_COMPARE_UPDATES   how long each run is (default: 200)
#   LMSUITE_BUILD             a finished build to use: nothing is then installed or built
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

prepare_data() {
    local split files
    for split in train validation; do
        files=("$1"/*"$split"*.json.gz)
        [[ -f ${files[0]} ]] || die "$1 has no *$split*.json.gz"
        ln -sf "$(realpath "${files[0]}")" "$output/$split.json.gz"
    done
    [[ -d $output/tokenizer ]] ||
        "$bin/lm-tokenize" train --vocab_size 1024 --output "$output/tokenizer" "$output/train.json.gz"
    "$bin/lm-tokenize" --tokenizer "$output/tokenizer" --output "$output" --tasks 1 "$output"/{train,validation}.json.gz
}

case $#:${1:-} in
    1:-h | 1:--help) print_help && exit ;;
    2:*) ;;
    *) usage_error "takes a folder of C4 and a folder for the results" ;;
esac
output=$2 updates=${LMSUITE_COMPARE_UPDATES:-200}
[[ $updates =~ ^[1-9][0-9]*$ ]] || usage_error "LMSUITE_COMPARE_UPDATES=$updates is not a positive number"

use_or_make_build demo
bin=$LMSUITE_BUILD/bin
mkdir -p "$output"
prepare_data "$1"
"$bin/lm-sweep" --study "$ROOT/scripts/compare-methods.json" --runs "$output/runs" --results "$output" \
    --model_config "$ROOT/scripts/demo-model.json" --data_path "$output/train.bin" --val_data_path "$output/validation.bin" \
    --num_training_steps "$updates" --warmup_steps $((updates / 10)) --eval_every $(((updates + 4) / 5)) --device cpu --threads 1
"$bin/lm-eval" compare --best --svg "$output/comparison.svg" --html "$output/comparison.html" "$output"/runs/* >/dev/null
