#!/usr/bin/env bash
# usage: scripts/test.sh [--quick | --full] [-B FOLDER] [-DNAME=VALUE...] [CTEST_ARGUMENT...]
#
# Installs what is missing, builds, and runs every test.
#   --quick        only the checks of the optimizers and the model, which take under 2 minutes on 2 cores: each against
#                  PyTorch, finite differences, a resumed run and a run on two ranks. It builds only what they need
#   --full         whole test matrices instead of samples, and the tests labelled heavy
#   -B FOLDER      where to build (default: build)
#   -DNAME=VALUE   a CMake option
# Other arguments go to ctest, such as -L unit or -R golden. The labels are unit, pipeline, reference, manual,
# cuda_emulated, slurm, package and heavy. The slurm tests need `scripts/setup.sh slurm`, which starts services.
# A test that lacks its data or its cluster is skipped, but with CI=true it fails. After a build, this runs some cases:
#   .reference-env/bin/python -m pytest tests/reference/test_export.py -k bfloat16
# LMSUITE_PYTHON names a Python with the reference packages; without it, one is made in .reference-env/.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

folder=$ROOT/build
cmake_options=()
ctest_arguments=()
tier=default
while (($# > 0)); do
    case $1 in
        -h | --help) print_help && exit ;;
        --quick | --full)
            [[ $tier == default || --$tier == "$1" ]] || usage_error "give --quick or --full, not both"
            tier=${1#--}
            ;;
        -B)
            (($# > 1)) || usage_error "-B needs a folder"
            folder=$2
            shift
            ;;
        -D*=*) cmake_options+=("$1") ;;
        *) ctest_arguments+=("$1") ;;
    esac
    shift
done

[[ $tier != full ]] || { export LMSUITE_FULL=1 && ctest_arguments+=(-C full); }
if [[ $tier != quick ]]; then
    "$ROOT/scripts/setup.sh" test demo pack
elif [[ ! -x $folder/bin/lm-train ]] || ! pkg-config --exists cmocka; then
    "$ROOT/scripts/setup.sh" quick
fi
pkg-config --exists cmocka || die "the tests need cmocka (libcmocka-dev)"
python=$("$ROOT/scripts/reference-python.sh")
cmake_options=(-DLMSUITE_TESTS=ON "-DLMSUITE_PYTHON=$python" "${cmake_options[@]}")
if [[ $tier == quick ]]; then
    configure "$folder" "${cmake_options[@]}"
    cmake --build "$folder" --parallel "$(nproc)" --target quick-tests >&2
    ctest_arguments+=(-C quick -L quick)
else
    build "$folder" "${cmake_options[@]}"
fi

relax_open_mpi
cd "$folder"
# Most tests keep one core busy, and some start a thread for every core.
jobs=$(($(nproc) < 4 ? $(nproc) : 4))
status=0
ctest --parallel "$jobs" --output-on-failure --no-tests=error "${ctest_arguments[@]}" || status=$?
# CTest names the files that have a skipped test, and leaves the reasons in its log.
if skipped=$(grep -as '^SKIPPED ' Testing/Temporary/LastTest.log); then
    printf '\nCTest says that a file "did not run" if any of its cases was skipped. Only these were:\n%s\n' "$skipped"
fi
exit $status
