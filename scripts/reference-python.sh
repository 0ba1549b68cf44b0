#!/usr/bin/env bash
# usage: scripts/reference-python.sh
#
# Prints the path of a Python with the reference packages, first making one in .reference-env/ if need be:
# from conda-forge where micromamba exists, else with venv and pip. LMSUITE_PYTHON names one to use instead.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

(($# == 0)) || usage_error "takes no arguments"

if [[ -n ${LMSUITE_PYTHON:-} ]]; then
    python=$(command -v "$LMSUITE_PYTHON") || die "LMSUITE_PYTHON=$LMSUITE_PYTHON is not a program"
    realpath --no-symlinks "$python" # a venv's python is a link that must not be followed
    exit
fi

# ruff's formatting changes between minor versions.
packages=("transformers>=5,<6" tokenizers safetensors h5py numpy pytest "ruff>=0.16,<0.17")
environment=$ROOT/.reference-env
# Written last, so a half-made environment is redone, as is one that was moved or made from another list.
stamp=$environment/made-from
recipe="$environment ${packages[*]}"

make_with_micromamba() {
    say "installing in $environment, from conda-forge: python pytorch-cpu ${packages[*]}"
    micromamba create --yes --quiet --prefix "$environment" --override-channels --channel conda-forge \
        python=3.12 pytorch-cpu "${packages[@]}"
}

make_with_pip() {
    python3 -c 'import ensurepip' 2>/dev/null || "$ROOT/scripts/setup.sh" venv
    say "installing in $environment, with pip: torch ${packages[*]}"
    say "pip's default torch brings several GB of CUDA libraries; with micromamba on PATH they are left out"
    say "to use a Python that already has these packages, stop now and set LMSUITE_PYTHON to its path"
    python3 -m venv "$environment"
    "$environment/bin/python" -m pip install --quiet torch "${packages[@]}"
}

if [[ ! -f $stamp || $(<"$stamp") != "$recipe" ]]; then
    rm -rf "$environment"
    if have micromamba; then make_with_micromamba; else make_with_pip; fi >&2
    "$environment/bin/python" -c 'import h5py, pytest; from transformers import LlamaForCausalLM' >&2
    echo "$recipe" >"$stamp"
fi
# From PyPI either way: conda-forge's tensorboard, wandb and pyarrow need another protobuf library than its PyTorch.
# pip gets them in one call with transformers, since a call may break what only other packages need.
from_pypi=(sentencepiece tensorboard "wandb>=0.32" mypy pyarrow datasets)
for package in "${from_pypi[@]}"; do
    compgen -G "$environment/lib/python*/site-packages/${package%%>*}" >/dev/null && continue
    say "installing in $environment, with pip: ${from_pypi[*]}"
    "$environment/bin/python" -m pip install --quiet "${packages[0]}" "${from_pypi[@]}" >&2
done
echo "$environment/bin/python"
