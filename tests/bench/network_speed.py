"""Shows how far communication overlaps computation, between hosts whose links are slow. It needs root.

Each round times a step three ways: on fast links, which is computing alone; on slow links with two tokens a host, which
is sending alone; and on slow links with the whole batch. Without overlap the third would be the sum of the other two.
"""

import argparse
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from bench.common import CONSTANT_RATE, positive
from bench.report import Target, report, take_turns
from support.network import HOSTS, Network, Unavailable
from support.results import update_metrics
from support.small_run import CONFIG, SmallRun

UNTIMED = 1
MODEL = CONFIG | {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 8, "initializer_range": 0.02}
MODES = ["none", "optimizer", "full"]
RATIO = "both, over the sum of the two"


class Runs:
    def __init__(self, options, network, folder):
        self.options, self.network, self.small, self.save_dir = options, network, SmallRun(folder), folder / "run"
        self.small.config.write_text(options.model_config.read_text() if options.model_config else json.dumps(MODEL))

    def step(self, sharding, link_speed, sequences, length):
        """Returns the seconds of a step, and the bytes that a rank sends in it."""
        hosts = HOSTS[: self.options.hosts]
        flags = CONSTANT_RATE | {"num_training_steps": UNTIMED + self.options.updates, "sharding": sharding}
        flags |= {"layout": "stream", "max_length": length, "batch_size": sequences, "device": "cpu"}
        flags |= {"total_batch_size": sequences * len(hosts)}
        self.network.limit_links(link_speed)
        self.network.run("lm-train", *self.small.arguments(self.save_dir, flags), hosts=hosts)
        lines = update_metrics(self.save_dir)
        shutil.rmtree(self.save_dir)
        tokens = lines[1]["tokens_seen"] - lines[0]["tokens_seen"]
        return median(tokens / line["throughput_tokens"] for line in lines[UNTIMED:]), lines[-1]["bytes_sent"]


def compare(runs, sharding):
    options, rounds = runs.options, []
    batch = (options.batch_size, options.max_length)
    seconds, sent = runs.step(sharding, None, *batch)
    speed = sent / (options.sending * seconds)
    sides = {"computing": (None, *batch), "sending": (speed, 1, 2), "both": (speed, *batch)}
    for index in range(options.rounds):
        steps = take_turns({side: partial(runs.step, sharding, *how) for side, how in sides.items()}, index)
        computing, sending, both = (seconds for seconds, _ in steps.values())
        figures = {f"{side}, seconds": seconds for side, (seconds, _) in steps.items()}
        figures["the longer of the two, over their sum"] = max(computing, sending) / (computing + sending)
        rounds.append(figures | {RATIO: both / (computing + sending)})
    report(f"--sharding {sharding} at {speed / 1e6:.1f} MB/s", rounds, {RATIO: Target("below", 0.9)})


def parse_options():
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh network", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model_config", type=Path, help="the model, in place of one with 8 layers of width 256")
    add("--hosts", type=int, choices=range(2, len(HOSTS) + 1), default=2, help="each runs one rank and needs a core")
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
