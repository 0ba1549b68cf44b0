"""Times a refresh of llama_60m's GaLore projectors on the CPU, against torch.linalg.svd on the same matrices."""

import argparse
import json
import statistics
import struct
import subprocess
import time

import torch
from bench.common import positive
from support.programs import ENVIRONMENT, command

SHAPES = [(512, 512)] * 32 + [(1376, 512)] * 16 + [(512, 1376)] * 8
RANK = 128
TARGET = 0.5


def flat(rows, cols):
    return torch.randn(rows, cols)


def falling(rows, cols):
    """Singular value i is about 1 / i."""
    side = min(rows, cols)
    return (flat(rows, side) / torch.arange(1, side + 1)) @ flat(side, cols)


def time_lmsuite(matrices, threads):
    data = b"".join(struct.pack("3q", *x.shape, RANK) + x.numpy().tobytes() for x in matrices)
    line = command("refresh_time", "--threads", threads)
    times = json.loads(subprocess.run(line, input=data, stdout=subprocess.PIPE, env=ENVIRONMENT, check=True).stdout)
    assert times["matrices"] == len(matrices)
    return times


def time_pytorch(matrices, threads):
    torch.set_num_threads(threads)
    torch.linalg.svd(matrices[0], full_matrices=False)
    wall, cpu = time.perf_counter(), time.process_time()
    for x in matrices:
        torch.linalg.svd(x, full_matrices=False)
    return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--threads", type=positive, default=2, help="for each side")
    parser.add_argument("--rounds", type=positive, default=3, help="the median is shown")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"| Spectrum | Clock | lmsuite, s | PyTorch, s | Ratio (target: at most {TARGET}) |\n|---|---|---|---|---|")
    for spectrum in (flat, falling):
        matrices = [spectrum(*shape) for shape in SHAPES]
        sides = (time_lmsuite, time_pytorch)
        rounds = [[side(matrices, options.threads) for side in sides] for _ in range(options.rounds)]
        for clock in ("wall", "cpu"):
            ours, theirs = (statistics.median(times[clock] for times in side) for side in zip(*rounds, strict=True))
            print(f"| {spectrum.__name__} | {clock} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
