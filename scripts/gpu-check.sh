#!/usr/bin/env bash
# usage: scripts/gpu-check.sh [OPTION...] [quick | PART...]
#        scripts/gpu-check.sh --pack FILE.tar.xz [--emulated] [--c4 FOLDER] [--tokenizer PATH]
#
# Checks the CUDA path on this machine's GPU, carrying on past failures, and adds the results to one report.
# It runs all parts by default, on the first GPU of CUDA_VISIBLE_DEVICES. The three headings each name a group of parts.
#
# checks
#   self-test     every operation equals the CPU's, in all three types
#   resume-60m    llama_60m on C4, stopped and resumed, ends with the same bytes
#   golden        the recorded runs in ../shared/golden replay in fp32
#   precision     three small models train as on the CPU, in all three types
#   length-2048   training at sequence length 2,048 agrees with the CPU's, and resumes to the same bytes
#   resume        the runs of `precision` resume to the same bytes
#   methods       every optimizer, form of layer and model family agrees with the CPU's
#   memory        the options that save memory agree with a plain run
#   ranks         training on several ranks agrees with one rank, and resumes to the same bytes
#   sharding      the methods agree with one rank in each mode; LMSUITE_FULL=1 runs every case, not a sample
# sanitizers
#   memcheck racecheck synccheck initcheck         that tool of compute-sanitizer finds nothing
# benchmarks
#   speed-60m speed-350m speed-1b speed-2048       tokens a second and MFU; the memory must be within the plan
#   profile-60m profile-1b profile-2048            each kernel's launches and time; these need CUPTI
#   bench-60m bench-350m bench-1b bench-2048       lm-train beside three PyTorch trainers; these need PyTorch with CUDA
#   bench-methods                                  each optimizer's step beside AdamW's
#
# The benchmarks named 2048 train llama_350m at that sequence length. On an H100, a benchmark also fails if it misses
# its speed target. tests/support/comparisons.py has the tolerances of the checks. If there are fewer GPUs than ranks,
# the ranks share them and NCCL uses sockets, which checks the calls and their order but neither NVLink nor speed.
#
# `quick` ends in under 4 minutes, not counting a build. It runs self-test, speed-60m, profile-60m, speed-1b,
# profile-1b, resume-60m and speed-2048 in that order, and then the other checks side by side. Any that do not fit are
# shown as not run.
#
#   --report FILE      the report (default: gpu-report.md); a part that is run again replaces its section
#   --limit SECONDS    a part that takes longer is stopped, and fails (default: 540)
#   --deadline SECONDS when `quick` stops its parts (default: 230)
#   --c4 FOLDER        for the benchmarks: a folder with a *train*.json.gz of C4 (default: ../shared/data/c4)
#   --tokenizer PATH   and T5's tokenizer (default: ../shared/tokenizers/t5)
#   --pack FILE        only write an archive, for a host that has CUDA and PyTorch but not lmsuite's libraries
#   --rebuild          in that archive: first recompile the kernels that have changed, for the card or CUDAARCHS
#   --emulated         rehearse on the emulator, which says nothing about a GPU; with --pack, take it along
#
# A part is PASSED, FAILED, SKIPPED (it lacks something), NOT RUN (quick's deadline came first) or UNFINISHED (the
# script was stopped during it).
#
# An archive's host needs a driver, Python, and a glibc and libstdc++ no older than the build's. cuBLAS, cuSOLVER and
# NCCL are looked for in the toolkit, LD_LIBRARY_PATH, the loader's cache and pip's nvidia-* packages, in that order.
# Give --rebuild if the host has another major release of CUDA. A change to kernels/device.h needs a new archive.
#
# LMSUITE_BUILD names a finished build to use, and LMSUITE_PYTHON the Python (default: python3).
# Exit status: 0 no part failed, 1 one did, 2 bad usage or no GPU.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
source "$ROOT/scripts/gpu-check/host.sh"
source "$ROOT/scripts/gpu-check/jobs.sh"
source "$ROOT/scripts/gpu-check/pack.sh"
source "$ROOT/scripts/gpu-check/parts.sh"
source "$ROOT/scripts/gpu-check/report.sh"
source "$ROOT/scripts/gpu-check/schedule.sh"

readonly QUICK_IN_ORDER=(self-test speed-60m profile-60m speed-1b profile-1b resume-60m speed-2048)
readonly SMALL_CHECKS=(golden precision length-2048 resume methods memory ranks sharding)
readonly SANITIZERS=(memcheck racecheck synccheck initcheck)
readonly COMPARISONS=(bench-60m bench-350m bench-1b bench-2048 bench-methods)
readonly CHECKS=(self-test resume-60m "${SMALL_CHECKS[@]}")
readonly BENCHMARKS=(speed-{60m,350m,1b,2048} profile-{60m,1b,2048} "${COMPARISONS[@]}")
readonly PARTS=("${QUICK_IN_ORDER[@]}" "${SMALL_CHECKS[@]}" "${SANITIZERS[@]}"
    speed-350m profile-2048 "${COMPARISONS[@]}")
readonly QUICK_DEADLINE=230 # This leaves 10 of the 240 seconds for stopping the parts and writing the report.
SHARED=$(dirname "$ROOT")/shared

report=gpu-report.md limit=540 deadline="" archive="" quick=false rebuild=false emulated=false parts=()
c4=$SHARED/data/c4 tokenizer=$SHARED/tokenizers/t5

parse_arguments() {
    while (($# > 0)); do
        case $1 in
            -h | --help) print_help && exit ;;
            --report | --limit | --deadline | --c4 | --tokenizer | --pack)
                [[ -n ${2:-} ]] || usage_error "$1 needs a value"
                if [[ $1 == --pack ]]; then archive=$2; else printf -v "${1#--}" %s "$2"; fi
                shift
                ;;
            --rebuild) rebuild=true ;;
            --emulated) emulated=true ;;
            quick) quick=true ;;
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
    [[ $deadline =~ ^([1-9][0-9]*)?$ ]] || usage_error "--deadline $deadline is not a positive number of seconds"
    [[ -z $deadline ]] || $quick || usage_error "--deadline is for quick; --limit bounds each of the other parts"
    ! $quick || ((${#parts[@]} == 0)) || usage_error "quick chooses its own parts; run ${parts[0]} in another call"
    [[ -z $archive || ${#parts[@]}:$quick:$rebuild == 0:false:false ]] ||
        usage_error "--pack runs no part and rebuilds nothing"
    deadline=${deadline:-$QUICK_DEADLINE}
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
trap 'end_all_jobs; rm -rf "$work"' EXIT

if [[ -n $archive ]]; then
    pack
    exit
fi

open_report
if $rebuild; then
    gpu_architectures >/dev/null
    note_conditions
    run_parts 1 rebuild
    ((${#failed[@]} == 0)) || die "the kernels did not compile, so nothing was checked; see $report"
fi
if $quick; then start_the_clock; fi
choose_device
note_conditions
if $quick; then
    run_parts 1 "${QUICK_IN_ORDER[@]}"
    export OMP_WAIT_POLICY=passive # The checks share the cores, so an idle thread must not spin.
    run_parts "$(parts_at_once)" "${SMALL_CHECKS[@]}"
else
    run_parts 1 "${parts[@]}"
fi
summary_table
say "the report is $report"
((${#not_run[@]} == 0)) || say "not run, or not to the end: ${not_run[*]}"
((${#failed[@]} == 0)) || die "failed: ${failed[*]}"
