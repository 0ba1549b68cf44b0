#!/usr/bin/env bash
# usage: scripts/lint.sh [--full] [BUILD_FOLDER]
#
# Runs clang-format, shellcheck, ruff and clang-tidy on every file that git does not ignore, and mypy on lm-wandb's
# Python. It checks the direction of the includes, and changes no file.
# clang-tidy takes the compiler's flags from BUILD_FOLDER (default: build), and sees the kernels as the emulator does.
#   --full   its analyzer follows about twenty times as many steps through each function, and the vector kernels are
#            checked for every pair of instruction set and type, in place of each of them once
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

depth=() left_out='emulated-cuda.dir/.*[.]c[.]o'
if [[ ${1:-} == --full ]]; then
    depth=("--config={InheritParentConfig: true, ExtraArgs: [-Xclang, -analyzer-config, -Xclang, max-nodes=225000]}")
    shift
else
    left_out+='|lm_vector_(baseline_b?f16|avx2_(f32|bf16)|avx512_f(32|16)|avx2|baseline)[.]dir'
fi
case ${1:-} in
    -h | --help) print_help && exit ;;
    -*) usage_error "unknown option '$1'" ;;
esac
(($# <= 1)) || usage_error "takes one folder at most"
folder=$(realpath --canonicalize-missing "${1:-$ROOT/build}")

"$ROOT/scripts/setup.sh" test lint
python=$("$ROOT/scripts/reference-python.sh")
configure "$folder"
cd "$ROOT"

# files PATTERN...: NUL-separated, less those that are deleted but still in git's index.
files() {
    local file
    git ls-files -z --cached --others --exclude-standard -- "$@" | while IFS= read -r -d '' file; do
        [[ ! -f $file ]] || printf '%s\0' "$file"
    done
}

check_clang_format() {
    files '*.c' '*.h' '*.cu' '*.cuh' '*.cpp' '*.hpp' | xargs -0 clang-format --dry-run --Werror
}

check_includes() {
    scripts/check-includes.sh
}

check_shellcheck() {
    files '*.sh' .ci/run | xargs -0 shellcheck
}

check_ruff() {
    "$python" -m ruff check --quiet . && "$python" -m ruff format --quiet --check .
}

check_mypy() {
    "$python" -m mypy --strict --no-error-summary --cache-dir "$folder/mypy" upload
}

# The build's commands, less nvcc's, which clang cannot read, and less the emulator's second copies of C files.
write_clang_commands() {
    jq --arg left_out "$left_out" 'map(select(.command | contains(" -x cu ") or test($left_out) | not))' \
        "$folder/compile_commands.json" >"$1/compile_commands.json"
}

# Without the CUDA toolkit, the build has no command for the back end's files or the emulator's, and without
# Apache Arrow none for its module.
files_for_clang_tidy() {
    local file unchecked=()
    while IFS= read -r -d '' file; do
        if [[ ! $file =~ ^(kernels/cuda|tests/emulator|tests/gpu|common/formats/arrow)/ ]] ||
            grep -qF "/$file\"" "$1/compile_commands.json"; then
            printf '%s\0' "$file"
        else
            unchecked+=("$file")
        fi
    done < <(files '*.c' '*.cpp' '*.cu')
    ((${#unchecked[@]} > 0)) || return 0
    say "not checked, as this build lacks the CUDA toolkit or Apache Arrow: ${unchecked[*]}"
    [[ ${CI:-} != true ]]
}

# The filter drops the counts of what clang-tidy suppressed in system headers.
check_clang_tidy() {
    local commands=$folder/clang-tidy
    mkdir -p "$commands" && write_clang_commands "$commands" || return
    files_for_clang_tidy "$commands" |
        xargs -0 -n 1 -P "$(nproc)" clang-tidy --quiet -p "$commands" "${depth[@]}" \
            --extra-arg=-Wno-unknown-warning-option --extra-arg=-Wno-unused-command-line-argument 2>&1 |
        sed -E '/^[0-9]+ warnings? generated\.$/d'
}

failed=()
for tool in clang-format includes shellcheck ruff mypy clang-tidy; do
    say "$tool"
    "check_${tool//-/_}" || failed+=("$tool")
done
((${#failed[@]} == 0)) || die "failed: ${failed[*]}"
say "clean"
