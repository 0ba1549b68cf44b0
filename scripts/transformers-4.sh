#!/usr/bin/env bash
# usage: scripts/transformers-4.sh
#
# Prints a folder which, as PYTHONPATH, gives the reference Python transformers 4 in place of 5. It first installs that
# in .transformers-4/ if need be, with pip. PyTorch and the rest stay the reference Python's own.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

(($# == 0)) || usage_error "takes no arguments"

packages=(transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 requests urllib3 charset_normalizer idna certifi)
folder=$ROOT/.transformers-4
stamp=$folder/made-from # written last, so that a half-made folder is redone

if [[ ! -f $stamp || $(<"$stamp") != "${packages[*]}" ]]; then
    python=$("$ROOT/scripts/reference-python.sh")
    say "installing in $folder, with pip: ${packages[*]}"
    rm -rf "$folder"
    "$python" -m pip install --quiet --no-deps --no-compile --root-user-action ignore --target "$folder" \
        "${packages[@]}" >&2
    echo "${packages[*]}" >"$stamp"
fi
echo "$folder"
