#!/usr/bin/env bash
# usage: scripts/compare-methods.sh C4_FOLDER OUTPUT_FOLDER
#
# Trains the demo's model on C4 with six methods, and compares them: the picture in the README.
# Each method gets its best rate on one grid, and then a second seed. Running it again resumes.
# It writes OUTPUT_FOLDER/comparison.svg and comparison.html, and prints the table.
#
#   LMSUITE_COMPARE_UPDATES   how long each run is (default: 200)
#   LMSUITE_BUILD             a finished build to use: nothing is then installed or built
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

readonly RATES=(1e-4 3e-4 1e-3 3e-3 1e-2 3e-2 1e-1 3e-1)
# A name, the place in RATES where its search starts, and its options. The rank is a quarter of the width.
readonly METHODS=(
    "adamw   3 --optimizer adamw"
    "galore  4 --optimizer galore_adamw --rank 24 --galore_scale 0.25 --update_proj_gap 50"
    "fira    4 --optimizer fira_adamw --rank 24 --galore_scale 0.25 --update_proj_gap 50"
    "apollo  4 --optimizer apollo_adamw --rank 24 --update_proj_gap 50"
    "sltrain 3 --peft_model sltrain --rank 24 --lora_alpha 32 --sp_ratio 0.03"
    "lora    3 --peft_model lora --rank 24 --lora_alpha 32 --lora_dropout 0"
)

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

# train NAME RATE SEED OPTION...: prints the final validation loss, or 1000 if the run diverged.
train() {
    local run=$output/runs/$1-$2-seed$3 status=0
    "$bin/lm-train" --model_config "$ROOT/scripts/demo-model.json" --save_dir "$run" --lr "$2" --seed "$3" "${@:4}" \
        --data_path "$output/train.bin" --val_data_path "$output/validation.bin" --layout pack --max_length 128 \
        --total_batch_size 8 --num_training_steps "$updates" --warmup_steps $((updates / 10)) --grad_clipping 1 \
        --eval_every $(((updates + 4) / 5)) --eval_max_tokens 16K --device cpu --threads 1 2>"$run.log" || status=$?
    if ((status == 0)); then
        sed -n '$s/.*"eval_loss": \([^,]*\).*/\1/p' "$run/metrics.jsonl"
    elif grep -q 'has diverged' "$run.log"; then
        echo 1000
    else
        die "$(tail -n 1 "$run.log")"
    fi
}

# tune NAME PLACE OPTION...: walks along RATES until both neighbours are worse, and adds both seeds' runs to `chosen`.
tune() {
    local name=$1 best=$2 direction lowest loss
    lowest=$(train "$name" "${RATES[best]}" 1 "${@:3}")
    for direction in 1 -1; do
        while ((best + direction >= 0 && best + direction < ${#RATES[@]})); do
            loss=$(train "$name" "${RATES[best + direction]}" 1 "${@:3}")
            awk "BEGIN { exit !($loss < $lowest) }" || break
            lowest=$loss best=$((best + direction))
        done
    done
    say "$name: the best rate is ${RATES[best]}"
    train "$name" "${RATES[best]}" 2 "${@:3}" >/dev/null
    chosen+=("$output/runs/$name-${RATES[best]}"-seed{1,2})
}

case $#:${1:-} in
    1:-h | 1:--help) print_help && exit ;;
    2:*) ;;
    *) usage_error "takes a folder of C4 and a folder for the results" ;;
esac
output=$2 updates=${LMSUITE_COMPARE_UPDATES:-200} chosen=()
[[ $updates =~ ^[1-9][0-9]*$ ]] || usage_error "LMSUITE_COMPARE_UPDATES=$updates is not a positive number"

use_or_make_build demo
bin=$LMSUITE_BUILD/bin
mkdir -p "$output/runs"
prepare_data "$1"
for method in "${METHODS[@]}"; do
    read -ra words <<<"$method"
    tune "${words[@]}"
done
"$bin/lm-eval" compare --svg "$output/comparison.svg" --html "$output/comparison.html" "${chosen[@]}"
