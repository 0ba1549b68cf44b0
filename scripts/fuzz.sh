#!/usr/bin/env bash
# usage: scripts/fuzz.sh [--seconds N] [--build-only] [-B FOLDER] [TARGET...]
#
# Installs what is missing, builds the libFuzzer targets in tests/fuzz with ASan and UBSan, and runs those named, or all.
# By default each tries a fixed number of inputs, from the generated seeds and a fixed random seed.
#   --seconds N   run each for this long instead, and keep what it learns in FOLDER/corpus for the next such run
#   --build-only  run none
#   -B FOLDER     where to build (default: build-fuzz)
# An input that fails is left in FOLDER/findings; FOLDER/tests/fuzz/fuzz_TARGET FILE runs it again.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

folder=$ROOT/build-fuzz seconds="" build_only="" targets=()
while (($# > 0)); do
    case $1 in
        -h | --help) print_help && exit ;;
        --seconds)
            [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || usage_error "--seconds needs a positive number"
            seconds=$2
            shift
            ;;
        --build-only) build_only=yes ;;
        -B)
            (($# > 1)) || usage_error "-B needs a folder"
            folder=$2
            shift
            ;;
        *)
            [[ -f $ROOT/tests/fuzz/fuzz_$1.c ]] || usage_error "unknown option or target '$1'"
            targets+=("$1")
            ;;
    esac
    shift
done
if ((${#targets[@]} == 0)); then
    mapfile -t targets < <(basename -s .c "$ROOT"/tests/fuzz/fuzz_*.c | sed 's/^fuzz_//')
fi

# fuzz TARGET: prints one line, and after a failure the report.
fuzz() {
    local log=$folder/logs/$1.log corpus=$folder/corpus/$1 limits=(-max_total_time="$seconds")
    if [[ -z $seconds ]]; then
        case $1 in
            character_map | documents | pattern | saved_dataset | tokenizer_file | tokenizer_folder | weight_index) limits=(-runs=3000) ;;
            *) limits=(-runs=100000) ;;
        esac
        corpus=$folder/seeds/$1-grown limits+=(-seed=1 -reload=0)
    else
        limits+=(-entropic_scale_per_exec_time=1)
    fi
    # A zstd frame may ask for a window of 2 GiB, which is reserved and not touched.
    [[ $1 != documents ]] || limits+=(-malloc_limit_mb=2200)
    mkdir -p "$corpus"
    if "$folder/tests/fuzz/fuzz_$1" "${limits[@]}" -max_len=8192 -timeout=20 -dict="$folder/seeds/$1.dict" \
        -artifact_prefix="$folder/findings/$1-" "$corpus" "$folder/seeds/$1" &>"$log"; then
        sed -nE "s/^#([0-9]+)\s+DONE\s+cov: ([0-9]+).*/$1: clean after \1 inputs, which reached \2 edges/p" "$log"
    else
        grep -v '^#[0-9]' "$log" | tail -n 60
        echo "$1: FAILED; see $log"
        return 1
    fi
}

"$ROOT/scripts/setup.sh" fuzz
say "building in $folder"
configure "$folder" -DCMAKE_C_COMPILER=clang -DLMSUITE_FUZZ=ON -DLMSUITE_CUDA=OFF -DLMSUITE_USE_ONEDNN=OFF
cmake --build "$folder" --parallel "$(nproc)" --target fuzz_targets >&2
[[ -z $build_only ]] || exit 0
rm -rf "$folder/seeds"
python3 "$ROOT/tests/fuzz/seeds.py" "$folder/seeds"
mkdir -p "$folder"/{logs,findings}

export UBSAN_OPTIONS=print_stacktrace=1
runs=()
for target in "${targets[@]}"; do
    while (($(jobs -rp | wc -l) >= $(nproc))); do sleep 0.1; done
    fuzz "$target" &
    runs+=($!)
done
failures=0
for run in "${runs[@]}"; do
    wait "$run" || ((++failures))
done
((failures == 0)) || die "$failures of ${#targets[@]} targets failed"
