"""Shows how far communication overlaps computation, between hosts whose links are slow. It needs root.

Each round times a step three ways: on fast links, which is computing alone; on slow links with two tokens a rank, which
is sending alone; and on slow links with the whole batch. Without overlap the third would be the sum of the other two.
Under `none` and `hybrid` only the backward pass can hide the sending, and not that of the last layer that it reaches.
Under `hybrid` a host runs two ranks, which share its sequences.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from bench.common import CONSTANT_RATE, positive
from bench.report import Target, report, take_turns
from support.network import HOSTS, Network, Unavailable
from support.programs import run
from support.small_run import CONFIG, SmallRun

UNTIMED = 1
MODEL = CONFIG | {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 8, "initializer_range": 0.02}
MODES = ["none", "optimizer", "full", "hybrid"]
RATIO = "both, over the sum of the two"


def ranks_per_host_of(sharding):
    return 2 if sharding == "hybrid" else 1


class Runs:
    def __init__(self, options, network, folder):
        self.options, self.network, self.small, self.save_dir = options, network, SmallRun(folder), folder / "run"
        self.small.config.write_text(options.model_config.read_text() if options.model_config else json.dumps(MODEL))

    def arguments(self, sharding, sequences, length):
        ranks_per_host = ranks_per_host_of(sharding)
        sequences = max(1, sequences // ranks_per_host)
        flags = CONSTANT_RATE | {"num_training_steps": UNTIMED + self.options.updates, "sharding": sharding}
        flags |= {"layout": "stream", "max_length": length, "batch_size": sequences, "device": "cpu"}
        flags |= {"total_batch_size": sequences * ranks_per_host * self.options.hosts}
        return self.small.arguments(self.save_dir, flags)

    def bytes_out_of_a_host(self, sharding, sequences, length):
        cluster = [f"--nodes={self.options.hosts}", f"--ranks_per_node={ranks_per_host_of(sharding)}"]
        plan = run("lm-train", *self.arguments(sharding, sequences, length), "--plan", "--json", *cluster)
        return json.loads(plan.stdout)["bytes_between_nodes"]

    def step(self, sharding, link_speed, sequences, length):
        """Returns the seconds from one line of metrics to the next, which include what happens between two steps."""
        placement = {"hosts": HOSTS[: self.options.hosts], "ranks_per_host": ranks_per_host_of(sharding)}
        words = self.network.command("lm-train", *self.arguments(sharding, sequences, length), **placement)
        metrics, log, ends = self.save_dir / "metrics.jsonl", self.save_dir.with_name("log"), []
        self.network.limit_links(link_speed)
        with log.open("w") as output, subprocess.Popen(words, stderr=output, env=self.network.environment) as job:
            while len(ends) < UNTIMED + self.options.updates and job.poll() is None:
                lines = metrics.read_text().count("\n") if metrics.exists() else 0
                ends += [time.monotonic()] * (lines - len(ends))
                time.sleep(0.005)
        if job.returncode != 0:
            sys.exit(log.read_text())
        shutil.rmtree(self.save_dir)
        return median(end - start for start, end in pairwise(ends[UNTIMED - 1 :]))


def compare(runs, sharding):
    options, rounds = runs.options, []
    batch = (options.batch_size, options.max_length)
    wanted = options.sending * runs.step(sharding, None, *batch)
    speed = runs.bytes_out_of_a_host(sharding, *batch) / wanted
    speed *= runs.step(sharding, speed, 1, 2) / wanted  # TCP does not fill a link in both directions at once.
    sides = {"computing": (None, *batch), "sending": (speed, 1, 2), "both": (speed, *batch)}
    for index in range(options.rounds):
        steps = take_turns({side: partial(runs.step, sharding, *how) for side, how in sides.items()}, index)
        computing, sending, both = steps.values()
        figures = {f"{side}, seconds": seconds for side, seconds in steps.items()}
        figures["the longer of the two, over their sum"] = max(computing, sending) / (computing + sending)
        rounds.append(figures | {RATIO: both / (computing + sending)})
    report(f"--sharding {sharding} at {speed / 1e6:.1f} MB/s", rounds, {RATIO: Target("below", 0.8)})


def parse_options():
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh network", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model_config", type=Path, help="the model, in place of one with 8 layers of width 256")
    add("--hosts", type=int, choices=range(2, len(HOSTS) + 1), default=2, help="each needs a core")
    add("--sharding", nargs="+", choices=MODES, default=MODES, help="the modes")
    add("--sending", type=float, default=0.7, help="links are slowed until sending takes this share of computing")
    add("--max_length", type=positive, default=128, help="tokens in a sequence")
    add("--batch_size", type=positive, default=16, help="sequences on a host in a step")
    add("--updates", type=positive, default=3, help="timed steps in a run")
    add("--rounds", type=positive, default=3, help="runs of each side")
    options = parser.parse_args()
    if not options.sending > 0:
        parser.error("--sending must be above 0")
    if options.model_config and not options.model_config.is_file():
        parser.error(f"{options.model_config} does not exist")
    return options


def main():
    options = parse_options()
    try:
        with tempfile.TemporaryDirectory(prefix="lmsuite-bench-") as folder, Network() as network:
            network.start()
            runs = Runs(options, network, Path(folder))
            for sharding in options.sharding:
                compare(runs, sharding)
    except Unavailable as cause:
        sys.exit(f"needs hosts in network namespaces, with tc's tbf: {cause}")


if __name__ == "__main__":
    main()
