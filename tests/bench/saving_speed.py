"""Compares the pause for a save in the background with a blocking save, in the same run.

A run takes two short steps with AdamW. It saves the first in the background, and the second, as its last,
while the training waits. The checkpoints go to --folder, whose disk decides how long a blocking save takes.
"""

import argparse
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from bench.common import CONSTANT_RATE, add_data_arguments, find_c4_file, positive
from bench.report import Target, report
from support.programs import ROOT, run
from support.samples import c4_sample

SHARE = "in the background, over blocking"


def pauses(options, data_path, save_dir):
    flags = {"model_config": options.model_config, "data_path": data_path, "save_dir": save_dir, "device": "cpu"}
    flags |= {"layout": "stream", "max_length": options.max_length, "total_batch_size": options.total_batch_size}
    flags |= CONSTANT_RATE | {"num_training_steps": 2, "save_every": 1, "sharding": options.sharding}
    flags |= {"threads": max(1, options.threads // options.ranks)}
    log = run("lm-train", *(f"--{name}={value}" for name, value in flags.items()), ranks=options.ranks).stderr
    shutil.rmtree(save_dir)
    if "written in the background" not in log:
        sys.exit(f"the run did not save in the background:\n{log}")
    background, blocking = map(float, re.findall(r"with a pause of ([\d.]+)s", log))
    return {"in the background, seconds": background, "blocking, seconds": blocking, SHARE: background / blocking}


def parse_options():
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh saving", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_data_arguments(parser)
    add = parser.add_argument
    add("--model_config", type=Path, default=ROOT / "configs/llama_350m.json", help="the model")
    add(
        "--folder", type=Path, default=Path(tempfile.gettempdir()), help="where to save; it needs two checkpoints' room"
    )
    add("--ranks", type=positive, default=1, help="of each run")
    add("--sharding", default="full", help="on several ranks")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="for all ranks together")
    add("--max_length", type=positive, default=16, help="tokens in a sequence")
    add("--total_batch_size", type=positive, default=1, help="sequences in a step")
    add("--rounds", type=positive, default=3, help="runs")
    options = parser.parse_args()
    options.c4_file = find_c4_file(parser, options)
    return options


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory(prefix="lmsuite-bench-", dir=options.folder) as name:
        data_path = c4_sample(options.c4_file, 200, options.tokenizer, Path(name)).path
        rounds = [pauses(options, data_path, Path(name) / "run") for _ in range(options.rounds)]
    print(f"{options.model_config.stem}, fp32, AdamW, {options.threads} threads, --ranks {options.ranks}")
    report("pause for a save", rounds, {SHARE: Target("at most", 1 / 5)})


if __name__ == "__main__":
    main()
