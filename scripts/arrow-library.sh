#!/usr/bin/env bash
# usage: scripts/arrow-library.sh
#
# Makes sure that CMake finds Apache Arrow's C++ library, which reads Parquet and Arrow files. Where pkg-config knows of
# none, it puts Arrow's own pyarrow wheel from PyPI into .arrow/ (200 MB), which needs pip and no root.
# Where that fails too, it says so and succeeds, since the rest of lmsuite builds without it.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

case $#:${1:-} in
    0:) ;;
    1:-h | 1:--help) print_help && exit ;;
    *) usage_error "takes no arguments" ;;
esac

oldest=21 # cmake/Arrow.cmake has this number too
package="pyarrow>=$oldest,<28"
folder=$ROOT/.arrow

# The folder gets its name last, so a half-made one is never used.
install_wheel() {
    local python partial=$folder.partial-$$
    for python in python3 /usr/bin/python3 "${LMSUITE_PYTHON:-$ROOT/.reference-env/bin/python}"; do
        "$python" -m pip --version &>/dev/null || continue
        say "installing in $folder, with pip: $package"
        PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
            --only-binary :all: --retries 1 --target "$partial" "$package" >&2 && mv -T "$partial" "$folder" && return
        rm -rf "$partial"
        break
    done
    return 1
}

pkg-config --atleast-version=$oldest parquet 2>/dev/null || [[ -d $folder/pyarrow ]] || install_wheel ||
    say "pip is missing, or cannot get $package: unless CMake finds another Apache Arrow, this build will not read" \
        "Parquet or Arrow files (see docs/install.md)"
