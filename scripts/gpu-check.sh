#!/usr/bin/env bash
# usage: scripts/gpu-check.sh [OPTION...] [PART...]
#        scripts/gpu-check.sh --pack FILE.tar.xz [--emulated] [--c4 FOLDER] [--tokenizer PATH]
#
# Checks the CUDA path on this machine's GPU, carrying on past failures, and adds the results to one report.
# The parts, all of them by default; `checks`, `sanitizers` and `benchmarks` name a line of them:
#   checks       self-test golden precision resume methods memory ranks sharding
#   sanitizers   memcheck racecheck synccheck initcheck
#   benchmarks   bench-60m bench-350m bench-1b bench-methods profile-60m profile-1b
#
#   --report FILE      the report (default: gpu-report.md); a part that is run again replaces its section
#   --limit SECONDS    a part that takes longer is stopped, and fails (default: 540)
#   --c4 FOLDER        for the benchmarks: a folder with a *train*.json.gz of C4 (default: ../shared/data/c4)
#   --tokenizer PATH   and T5's tokenizer (default: ../shared/tokenizers/t5)
#   --pack FILE        only write an archive, for a host that has CUDA and PyTorch but not lmsuite's libraries
#   --rebuild          in that archive: first recompile the kernels that have changed, for the card present
#   --emulated         rehearse on the emulator, which says nothing about a GPU; with --pack, take it along
#
# LMSUITE_BUILD names a finished build to use, and LMSUITE_PYTHON the Python (default: python3).
# Exit status: 0 no part failed, 1 one did, 2 bad usage or no GPU.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
source "$ROOT/scripts/gpu-check/host.sh"
source "$ROOT/scripts/gpu-check/pack.sh"
source "$ROOT/scripts/gpu-check/parts.sh"
source "$ROOT/scripts/gpu-check/report.sh"

readonly CHECKS=(self-test golden precision resume methods memory ranks sharding)
readonly SANITIZERS=(memcheck racecheck synccheck initcheck)
readonly BENCHMARKS=(bench-60m bench-350m bench-1b bench-methods profile-60m profile-1b)
readonly PARTS=("${CHECKS[@]}" "${SANITIZERS[@]}" "${BENCHMARKS[@]}")
SHARED=$(dirname "$ROOT")/shared

report=gpu-report.md limit=540 archive="" rebuild=false emulated=false parts=()
c4=$SHARED/data/c4 tokenizer=$SHARED/tokenizers/t5

parse_arguments() {
    while (($# > 0)); do
        case $1 in
            -h | --help) print_help && exit ;;
            --report | --limit | --c4 | --tokenizer | --pack)
                [[ -n ${2:-} ]] || usage_error "$1 needs a value"
                if [[ $1 == --pack ]]; then archive=$2; else printf -v "${1#--}" %s "$2"; fi
                shift
                ;;
            --rebuild) rebuild=true ;;
            --emulated) emulated=true ;;
            checks) parts+=("${CHECKS[@]}") ;;
            sanitizers) parts+=("${SANITIZERS[@]}") ;;
            benchmarks) parts+=("${BENCHMARKS[@]}") ;;
            *)
                [[ $1 != *" "* && " ${PARTS[*]} " == *" $1 "* ]] || usage_error "unknown option or part '$1'"
                parts+=("$1")
                ;;
        esac
        shift
    done
    [[ $limit =~ ^[1-9][0-9]*$ ]] || usage_error "--limit $limit is not a positive number of seconds"
    [[ -z $archive || ${#parts[@]}:$rebuild == 0:false ]] || usage_error "--pack runs no part and rebuilds nothing"
    ((${#parts[@]} > 0)) || parts=("${PARTS[@]}")
}

find_programs() {
    if in_archive; then
        [[ -z $archive ]] || refuse "--pack needs a checkout, and this is an archive"
        export LMSUITE_BUILD=$ROOT/build LMSUITE_MPIEXEC=$ROOT/build/bin/mpiexec
    else
        ! $rebuild || refuse "--rebuild is for an archive; a checkout's build recompiles what has changed"
        use_or_make_build test
        LMSUITE_BUILD=$(realpath "$LMSUITE_BUILD")
        LMSUITE_MPIEXEC=$(mpiexec_of "$LMSUITE_BUILD")
        export LMSUITE_BUILD LMSUITE_MPIEXEC
    fi
    module=$LMSUITE_BUILD/lib/lmsuite-cuda.so
    emulator=$LMSUITE_BUILD/tests/emulator/emulated-cuda.so
    [[ -f $module ]] || refuse "$LMSUITE_BUILD was built without CUDA; install its toolkit and NCCL, and build again"
    ! $emulated || [[ -f $emulator ]] || refuse "$emulator is missing; build the tests, and pack with --emulated"
}

parse_arguments "$@"
find_programs
work=$(mktemp -d)
trap 'stop_running_part; rm -rf "$work"' EXIT

if [[ -n $archive ]]; then
    pack
    exit
fi

open_report
if $rebuild; then
    gpu_architectures >/dev/null
    note_conditions
    run_part rebuild || die "the kernels did not compile, so nothing was checked; see $report"
fi
choose_device
note_conditions
failed=()
for part in "${parts[@]}"; do
    run_part "$part" || failed+=("$part")
done
summary_table
say "the report is $report"
((${#failed[@]} == 0)) || die "failed: ${failed[*]}"
