"""Times lm-train beside itself on C4: on two cores and one, in bf16 and fp32, at its start, and at ten times the sizes.

Each run is a process of its own. The order changes from round to round, and each ratio is taken within a round.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean

from bench.common import CONSTANT_RATE, add_data_arguments, find_c4_file, measure, model_flops, positive
from bench.report import Target, report, take_turns
from support.programs import ROOT, command
from support.results import update_metrics

PARTS = ["cores", "types", "start", "growth"]
GROWTH = 10


class Benchmark:
    def __init__(self, options, folder):
        self.options, self.folder, self.save_dir = options, folder, folder / "run"
        self.data = self.prepare(options.c4_file, folder / "data")[0]

    def prepare(self, text, folder):
        """Gives the dataset, and the peak memory of the two stages."""
        tokenize = command("lm-tokenize", "--tokenizer", self.options.tokenizer, "--output", folder, text)
        peak_bytes = measure(tokenize)[1]
        shard = command("lm-shard", "--output", folder / "set/train.h5", *folder.glob("*.bin"))
        return folder / "set/train.h5", max(peak_bytes, measure(shard)[1])

    def training(self, ranks=1, **changes):
        shutil.rmtree(self.save_dir, ignore_errors=True)
        flags = {name: getattr(self.options, name) for name in ("model_config", "max_length", "total_batch_size")}
        flags |= {"data_path": self.data, "save_dir": self.save_dir, "layout": "stream", "device": "cpu"}
        flags |= CONSTANT_RATE | {"num_training_steps": 1 + self.options.updates}
        return command("lm-train", *(f"--{name}={value}" for name, value in (flags | changes).items()), ranks=ranks)

    def steady_run(self, **changes):
        """The seconds of an update after the first, and the peak memory."""
        peak_bytes = measure(self.training(**changes))[1]
        lines = update_metrics(self.save_dir)
        return fmean(lines[0]["tokens_seen"] / line["throughput_tokens"] for line in lines[1:]), peak_bytes

    def cores(self):
        ways = {"one thread": {"threads": 1}, "two threads": {"threads": 2}, "two ranks": {"threads": 1, "ranks": 2}}
        sides = {name: partial(self.steady_run, **way) for name, way in ways.items()}
        gains = {f"speed, {name} / one thread": name for name in list(ways)[1:]}
        turns = [take_turns(sides, index) for index in range(self.options.rounds)]
        rounds = [{gain: runs["one thread"][0] / runs[name][0] for gain, name in gains.items()} for runs in turns]
        report("two cores", rounds, dict.fromkeys(gains, Target("at least", 1.85)))

    def types(self):
        sides = {dtype: partial(self.steady_run, dtype=dtype) for dtype in ("float32", "bfloat16")}
        turns = [take_turns(sides, index) for index in range(self.options.rounds)]
        report("types", [{"speed, bf16 / fp32": runs["float32"][0] / runs["bfloat16"][0]} for runs in turns], {})

    def seconds_before_the_first_update(self):
        arguments, metrics = self.training(num_training_steps=1), self.save_dir / "metrics.jsonl"
        start = time.perf_counter()
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not (metrics.exists() and metrics.stat().st_size > 0):
                time.sleep(0.005)
            seconds = time.perf_counter() - start
            log = process.communicate()[1]
        if process.returncode != 0:
            sys.exit(log)
        (line,) = update_metrics(self.save_dir)
        return seconds - line["tokens_seen"] / line["throughput_tokens"]

    def start(self):
        name = "seconds before the first update"
        rounds = [{name: self.seconds_before_the_first_update()} for _ in range(self.options.rounds)]
        report("start-up", rounds, {name: Target("below", 2)})

    def on_more_data(self, factor):
        text, folder = self.folder / "copies.json.gz", self.folder / "copies"
        text.write_bytes(self.options.c4_file.read_bytes() * factor)
        shutil.rmtree(folder, ignore_errors=True)
        start = time.perf_counter()
        data, peak_bytes = self.prepare(text, folder)
        small = {"model_config": self.options.small_config, "total_batch_size": 1, "num_training_steps": 1}
        peak_bytes = max(peak_bytes, measure(self.training(**small, data_path=data))[1])
        return time.perf_counter() - start, peak_bytes

    def on_longer_rows(self, factor):
        rows = {"max_length": factor * self.options.max_length, "total_batch_size": 4}
        return self.steady_run(model_config=self.options.small_config, **rows)

    def on_more_updates(self, factor):
        small = {"model_config": self.options.small_config, "total_batch_size": 1, "max_length": 16}
        start = time.perf_counter()
        peak_bytes = measure(self.training(**small, num_training_steps=factor * self.options.short_run))[1]
        return time.perf_counter() - start, peak_bytes

    def growth(self):
        config, length = json.loads(self.options.small_config.read_text()), self.options.max_length
        cases = {
            "the text, from tokenizing to an update": (self.on_more_data, GROWTH),
            "the length": (self.on_longer_rows, model_flops(config, [GROWTH * length]) / model_flops(config, [length])),
            "the updates": (self.on_more_updates, GROWTH),
        }
        for name, (work, work_ratio) in cases.items():
            sides = {factor: partial(work, factor) for factor in (1, GROWTH)}
            turns = [take_turns(sides, index) for index in range(self.options.rounds)]
            ratios = ["time, large / usual", "memory, large / usual"]
            rounds = [{ratio: runs[GROWTH][i] / runs[1][i] for i, ratio in enumerate(ratios)} for runs in turns]
            report(f"{GROWTH} x {name}", rounds, dict.fromkeys(ratios, Target("at most", work_ratio)))


def parse_options():
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh scaling", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_data_arguments(parser)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="those to measure")
    add("--model_config", type=Path, default=ROOT / "configs/llama_60m.json", help="for cores, types and start")
    add("--small_config", type=Path, default=ROOT / "configs/llama_9m.json", help="for growth")
    add("--max_length", type=positive, default=256, help="tokens in a sequence")
    add("--total_batch_size", type=positive, default=16, help="sequences in a step")
    add("--updates", type=positive, default=2, help="timed steps in a run, after one to warm up")
    add("--short_run", type=positive, default=50, help="steps of the run that grows tenfold")
    add("--rounds", type=positive, default=3, help="runs of each side")
    options = parser.parse_args()
    options.c4_file = find_c4_file(parser, options)
    return options


def main():
    options = parse_options()
    print(f"{options.model_config.stem}, and {options.small_config.stem} for growth; fp32, AdamW")
    with tempfile.TemporaryDirectory(prefix="lmsuite-bench-") as folder:
        benchmark = Benchmark(options, Path(folder))
        for part in options.parts:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
