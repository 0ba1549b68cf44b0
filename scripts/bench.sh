#!/usr/bin/env bash
# usage: scripts/bench.sh [all|scaling|saving|tokenize|shard|eval|optimizers|projection|network|throughput|methods|profile]
#                         [--device cuda] [OPTION...]
#
# Installs what is missing, builds, and compares lm-train's speed and memory with PyTorch's, on the CPU or on one GPU.
# With `all` it runs every CPU benchmark and lists the missed targets.
# With `scaling` it times two cores against one, bf16 against fp32, the start-up, and ten times the data, length and updates.
# With `saving` it compares the pause for a save in the background with a blocking save, at llama_350m.
# With `optimizers` it times each method's step and refresh alone instead, and with `projection` GaLore under
# --project_early beside AdamW.
# With `network`, which needs root, it shows how far communication overlaps computation on slow links.
# On a GPU, `throughput` gives one recipe's tokens a second, MFU and memory, `methods` times whole steps of each method,
# and `profile` times each kernel.
# With `tokenize` it compares lm-tokenize with other tokenizers, and with `shard` lm-shard with a plain copy.
# With `eval` it compares lm-eval's scoring and generation with transformers' on the CPU.
# The options are those of train_speed.py, gpu_speed.py and the others in tests/bench; --help lists them.
# LMSUITE_BUILD names a finished build to use, and LMSUITE_PYTHON a Python with the reference packages.
# For a GPU, that must be a Python whose PyTorch was built with CUDA.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

benchmark=train_speed
[[ " $* " != *" --device"[\ =]* ]] || benchmark=gpu_speed
case ${1:-} in
    all) benchmark=everything && shift ;;
    scaling | saving | tokenize | shard | eval | network) benchmark=$1_speed && shift ;;
    optimizers) benchmark=optimizer_speed && shift ;;
    projection) benchmark=projection_speed && shift ;;
    throughput | methods | profile) benchmark=gpu_$1 && shift ;;
esac

use_or_make_build test
python=$("$ROOT/scripts/reference-python.sh")
PYTHONPATH=$ROOT/tests exec "$python" -m "bench.$benchmark" "$@"
