#!/usr/bin/env bash
# usage: scripts/check-gradients.sh [CONFIG_JSON]
#
# Rebuilds the model in build/, and checks its backward pass against finite differences of its forward pass, with every
# registered form of linear layer. It names the first parameter whose gradient is wrong.
# Given a config.json, it checks that model, shrunk to a tiny size. Otherwise it checks each built-in kind of block.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

case ${1:-} in
    -h | --help) print_help && exit ;;
    -*) usage_error "unknown option '$1'" ;;
esac
(($# <= 1)) || usage_error "takes one config.json at most"

folder=$ROOT/build
if ! grep -qs '^LMSUITE_TESTS:BOOL=ON' "$folder/CMakeCache.txt" || [[ ! -d $folder/tests ]]; then
    pkg-config --exists cmocka || "$ROOT/scripts/setup.sh" test
    configure "$folder" -DLMSUITE_TESTS=ON
fi
cmake --build "$folder" --parallel "$(nproc)" --target test_gradients >&2
exec "$folder/tests/test_gradients" "$@"
