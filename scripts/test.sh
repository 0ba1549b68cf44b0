#!/usr/bin/env bash
# usage: scripts/test.sh [--full] [-B FOLDER] [-DNAME=VALUE...] [CTEST_ARGUMENT...]
#
# Installs what is missing, builds, and runs every test.
#   --full         whole test matrices instead of samples, and the tests labelled heavy
#   -B FOLDER      where to build (default: build)
#   -DNAME=VALUE   a CMake option
# Other arguments go to ctest, such as -L unit or -R golden.
# LMSUITE_PYTHON names a Python with the reference packages; without it, one is made in .reference-env/.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

folder=$ROOT/build
cmake_options=()
ctest_arguments=()
while (($# > 0)); do
    case $1 in
        -h | --help) print_help && exit ;;
        --full) export LMSUITE_FULL=1 && ctest_arguments+=(-C full) ;;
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

"$ROOT/scripts/setup.sh" test demo pack
pkg-config --exists cmocka || die "the tests need cmocka (libcmocka-dev)"
python=$("$ROOT/scripts/reference-python.sh")
build "$folder" -DLMSUITE_TESTS=ON "-DLMSUITE_PYTHON=$python" "${cmake_options[@]}"

relax_open_mpi
cd "$folder"
# Most tests keep one core busy, and some start a thread for every core.
exec ctest --parallel "$(($(nproc) < 4 ? $(nproc) : 4))" --output-on-failure --no-tests=error "${ctest_arguments[@]}"
