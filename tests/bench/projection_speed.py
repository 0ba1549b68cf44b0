"""Compares GaLore under --project_early with AdamW and with plain GaLore, between refreshes, on C4.

Each run is a process of its own, whose first two updates, the refresh and the one after it, are not timed. The order
changes from round to round, and each ratio is taken within a round. The traffic is that of a short run on two ranks.
"""

import argparse
import json
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

from bench.common import CONSTANT_RATE, add_data_arguments, block_parameters, find_c4_file, positive
from bench.report import Target, report, take_turns
from support.programs import ROOT, run
from support.results import update_metrics
from support.samples import c4_sample

UNTIMED = 2
ADAMW, GALORE, EARLY = "AdamW", "GaLore", "GaLore, projected early"


def train(options, folder, side, ranks=1, **changes):
    flags = {name: getattr(options, name) for name in ("model_config", "threads", "max_length", "total_batch_size")}
    flags |= {"data_path": options.data_path, "save_dir": folder / "run", "layout": "stream", "device": "cpu"}
    flags |= CONSTANT_RATE | {"num_training_steps": UNTIMED + options.updates}
    if side != ADAMW:
        flags |= {"optimizer": "galore_adamw", "rank": options.rank, "update_proj_gap": "1M"}
        flags |= {"project_early": side == EARLY}
    run("lm-train", *(f"--{name}={value}" for name, value in (flags | changes).items()), ranks=ranks)
    lines = update_metrics(folder / "run")
    shutil.rmtree(folder / "run")
    return lines


def seconds_a_token(lines):
    return fmean(1 / line["throughput_tokens"] for line in lines[UNTIMED:])


def share_of_target_bytes(options, folder):
    """On two ranks, each sends a gradient's bytes once. The other tensors' gradients are the same in both runs."""
    targets = 4 * block_parameters(json.loads(options.model_config.read_text()))
    short = {"threads": 1, "total_batch_size": 2, "num_training_steps": 2}
    whole, early = (train(options, folder, side, ranks=2, **short)[1]["bytes_sent"] for side in (ADAMW, EARLY))
    return 1 - (whole - early) / targets


def parse_options():
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh projection", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_data_arguments(parser)
    add = parser.add_argument
    add("--model_config", type=Path, default=ROOT / "configs/llama_60m.json", help="the model")
    add("--rank", type=positive, default=128, help="of the projection")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="for each run")
    add("--max_length", type=positive, default=256, help="tokens in a sequence")
    add("--total_batch_size", type=positive, default=16, help="sequences in a step")
    add("--updates", type=positive, default=2, help="timed steps in a run")
    add("--rounds", type=positive, default=3, help="runs of each side")
    options = parser.parse_args()
    options.c4_file = find_c4_file(parser, options)
    return options


def main():
    options, sides, rounds = parse_options(), [ADAMW, GALORE, EARLY], []
    with tempfile.TemporaryDirectory(prefix="lmsuite-bench-") as name:
        folder = Path(name)
        options.data_path = c4_sample(options.c4_file, 200, options.tokenizer, folder).path
        for index in range(options.rounds):
            runs = take_turns({side: partial(train, options, folder, side) for side in sides}, index)
            seconds = {side: seconds_a_token(lines) for side, lines in runs.items()}
            rounds.append({side: seconds[side] / seconds[ADAMW] for side in (GALORE, EARLY)})
        share = share_of_target_bytes(options, folder)

    print(f"{options.model_config.stem}, fp32, rank {options.rank}, {options.threads} threads")
    report("time a token, over that of AdamW", rounds, {EARLY: Target("below", 1)})
    print(f"share of the target matrices' bytes sent: {share:.3f}   {Target('below', 1 / 3).verdict(share)}")


if __name__ == "__main__":
    main()
