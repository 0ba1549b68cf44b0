#!/usr/bin/env bash
# usage: scripts/demo.sh [C4_FOLDER TOKENIZER]
#
# Installs what is missing, builds, then tokenizes, shards, trains on 2 ranks, evaluates and exports a small model.
# With no arguments it learns a small tokenizer, and then the English, of Debian's fortunes package.
# With them it trains llama_9m on the folder's first *train*.json.gz and scores its first *validation*.json.gz.
#
#   LMSUITE_DEMO_OUTPUT    where the results go (default: demo-output)
#   LMSUITE_DEMO_UPDATES   how long to train
#   LMSUITE_BUILD          a finished build to use: nothing is then installed or built
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

readonly RANKS=2 LEARNT_VOCABULARY=1024
readonly FORTUNES=/usr/share/games/fortunes
output=$(realpath --canonicalize-missing "${LMSUITE_DEMO_OUTPUT:-$ROOT/demo-output}")

# Only a folder that carries the demo's mark is cleared, and only of what the demo writes.
claim_output() {
    local mark=$output/.lmsuite-demo
    if [[ -e $output && ! -e $mark && -n $(ls -A "$output") ]]; then
        die "$output holds files that are not the demo's: set LMSUITE_DEMO_OUTPUT to a new folder"
    fi
    mkdir -p "$output"
    touch "$mark"
    rm -rf "${output:?}"/{text,tokenizer,tokens,data,model.json,run,export}
}

# first_file FOLDER SPLIT
first_file() {
    local files=("$1"/*"$2"*.json.gz)
    [[ -f ${files[0]} ]] || die "$1 has no *$2*.json.gz"
    realpath --no-symlinks "${files[0]}"
}

choose_c4() {
    train_text=$(first_file "$1" train)
    validation_text=$(first_file "$1" validation)
    tokenizer=$2
    [[ -e $tokenizer || $tokenizer == bytes ]] || die "$tokenizer: no such tokenizer file or folder"
    model=$ROOT/configs/llama_9m.json
    layout=pad max_length=256 rows=8 lr=3e-3 updates=150 validation_tokens=16K
}

choose_fortunes() {
    train_text=$output/text/fortunes-train.json.gz
    validation_text=$output/text/fortunes-validation.json.gz
    tokenizer=$output/tokenizer
    model=$ROOT/scripts/demo-model.json
    layout=pack max_length=128 rows=16 lr=4e-3 updates=950 validation_tokens=64K
}

write_fortunes() {
    local index files=()
    for index in "$FORTUNES"/*.dat; do
        [[ -f $index ]] || die "$FORTUNES has no text: install the package fortunes, or name C4_FOLDER and TOKENIZER"
        [[ $index == */ascii-art.dat || $index == */translate-me.dat ]] || files+=("${index%.dat}")
    done
    mkdir "$output/text"
    HELD_OUT=${validation_text%.gz} LC_ALL=C awk -f "$ROOT/scripts/fortunes-to-jsonl.awk" "${files[@]}" |
        gzip >"$train_text"
    gzip "${validation_text%.gz}"
}

# stage TITLE COMMAND...: shows the command in a form that can be pasted, and runs it.
stage() {
    printf '\n== %s\n$' "$1" >&2
    shift
    printf ' %q' "$@" >&2
    printf '\n' >&2
    "$@"
}

token_file() {
    echo "$output/tokens/$(basename "$1" .json.gz).bin"
}

# vocabulary_of TOKEN_FILE: the size of its tokenizer, which the index records.
vocabulary_of() {
    h5dump -a /tokenizer/vocab_size "${1%.bin}.h5" | sed -n 's/^ *(0): //p'
}

# first_number KEY: its value in the first JSON line on standard input that has it.
first_number() {
    sed -n "/\"$1\"/{s/.*\"$1\": *\([^,}]*\).*/\1/p;q;}"
}

run_stages() {
    local bin=$LMSUITE_BUILD/bin launch vocabulary score before after
    local threads=$((($(nproc) + 1) / RANKS))
    ((threads <= 4)) || threads=4 # these batches are too small for more
    launch=("$(mpiexec_of "$LMSUITE_BUILD")" -n "$RANKS")
    local scoring=(--layout "$layout" --max_length "$max_length" --threads "$threads")

    stage "1/5 Tokenize one training file and one validation file" \
        "$bin/lm-tokenize" --tokenizer "$tokenizer" --output "$output/tokens" --tasks 1 \
        "$train_text" "$validation_text"
    vocabulary=$(vocabulary_of "$(token_file "$train_text")")
    sed "s/\"vocab_size\": [0-9]*/\"vocab_size\": $vocabulary/" "$model" >"$output/model.json"

    stage "2/5 Shuffle and shard" \
        "$bin/lm-shard" --output "$output/data/train.h5" --shard_tokens 1M "$(token_file "$train_text")"

    stage "3/5 Train on $RANKS ranks" \
        "${launch[@]}" "$bin/lm-train" --device cpu --model_config "$output/model.json" --save_dir "$output/run" \
        --data_path "$output/data/train.h5" --val_data_path "$(token_file "$validation_text")" "${scoring[@]}" \
        --batch_size $((rows / RANKS)) --total_batch_size "$rows" --num_training_steps "$updates" \
        --lr "$lr" --warmup_steps $((updates / 10)) --weight_decay 0.1 --grad_clipping 1 \
        --eval_at_begining --eval_max_tokens "$validation_tokens"

    score=$(stage "4/5 Evaluate on $RANKS ranks" \
        "${launch[@]}" "$bin/lm-eval" --device cpu --checkpoint "$output/run" \
        --data_path "$(token_file "$validation_text")" "${scoring[@]}" --max_tokens "$validation_tokens" --json)
    echo "$score"

    stage "5/5 Export for Hugging Face" "$bin/lm-convert" "$output/run" "$output/export"

    before=$(first_number eval_perplexity <"$output/run/metrics.jsonl")
    after=$(first_number perplexity <<<"$score")
    LC_ALL=C printf '\nValidation perplexity: %.2f before training, %.2f after\n' "$before" "$after"
    echo "Exported model: $output/export"
}

case $#:${1:-} in
    1:-h | 1:--help) print_help && exit ;;
    0:) choose_fortunes ;;
    2:*) choose_c4 "$1" "$2" ;;
    *) usage_error "takes no arguments, or a folder and a tokenizer" ;;
esac
updates=${LMSUITE_DEMO_UPDATES:-$updates}
[[ $updates =~ ^[1-9][0-9]*$ ]] || usage_error "LMSUITE_DEMO_UPDATES=$updates is not a positive number"

use_or_make_build demo
have h5dump || die "needs h5dump (hdf5-tools), to read the size of the vocabulary"
claim_output
if (($# == 0)); then
    write_fortunes
    stage "Learn a byte-level BPE from the training file" \
        "$LMSUITE_BUILD/bin/lm-tokenize" train --vocab_size $LEARNT_VOCABULARY --output "$tokenizer" "$train_text"
fi
relax_open_mpi
run_stages
