"""Compares lm-train with transformers, eager and under torch.compile with fused AdamW: AdamW on the same C4 rows, from
the same weights. The targets are for fp32. In bf16 PyTorch's weights and state are bf16 too, as in the papers'
trainers, while lm-train keeps fp32 masters.

Each run is a process of its own, and its first update is not timed. The sides take turns to go first, and each ratio is
taken within a round.
"""

# PyTorch must stay out of this process: Linux starts a child's peak resident size at its parent's.

import argparse
import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from bench.common import (
    CONSTANT_RATE,
    PYTORCH_TRAINER,
    add_data_arguments,
    find_c4_file,
    measure,
    model_flops,
    positive,
)
from bench.report import Target, report, take_turns
from support.programs import ROOT, command, run
from support.results import update_metrics
from support.rows import count_tokens, make_rows, sequences_of
from support.samples import c4_sample

LAYOUTS = ["pad", "stream"]
LR, WEIGHT_DECAY = 1e-3, 0.1
LOSS_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.02}
SURVEYED_DOCUMENTS = 2000

OURS, EAGER, COMPILED = "lm-train", "eager", "compiled"
EFFICIENCY = "model rate / product rate"
TARGETS = {
    "pad": {
        f"speed, {OURS} / {EAGER}": Target("at least", 2),
        f"speed, {OURS} / {COMPILED}": Target("at least", 1.4),
        f"memory, {OURS} / {EAGER}": Target("at most", 0.6),
    },
    "stream": {f"speed, {OURS} / {EAGER}": Target("at least", 1.15), f"speed, {OURS} / {COMPILED}": Target("above", 1)},
}
LEAST_WIDTH_FOR_EFFICIENCY = 512  # llama_60m's


@dataclass
class Run:
    losses: list[float]
    seconds: float  # of the timed updates
    peak_bytes: int


class Workload:
    """The updates of one layout, and the ways to run them."""

    def __init__(self, options, layout, sample, model_folder):
        self.options, self.layout, self.sample, self.model_folder = options, layout, sample, model_folder
        size, count = options.total_batch_size, options.updates + 1
        rows = make_rows(sample.documents, layout, options.max_length)
        if len(rows) < size * count:
            sys.exit(f"the data has {len(rows)} {layout} sequences, and {size * count} are needed")
        self.updates = [rows[first : first + size] for first in range(0, size * count, size)]
        self.tokens = [count_tokens(update, layout, options.max_length) for update in self.updates]
        self.timed_rows, self.timed_tokens = rows[size : size * count], sum(self.tokens[1:])

    def common_settings(self):
        chosen = {name: getattr(self.options, name) for name in ("threads", "batch_size", "max_length")}
        chosen |= {"layout": self.layout, "device": "cpu", "dtype": self.options.dtype}
        return {**chosen, "lr": LR, "weight_decay": WEIGHT_DECAY}

    def run_lmsuite(self):
        save_dir = self.model_folder.with_name("run")
        settings = {
            **self.common_settings(),
            "init_from": self.model_folder,
            "data_path": self.sample.path,
            "save_dir": save_dir,
            "shuffle": "false",
            "total_batch_size": self.options.total_batch_size,
            "num_training_steps": len(self.updates),
            **CONSTANT_RATE,
        }
        arguments = command("lm-train", *(f"--{name}={value}" for name, value in settings.items()))
        _, peak_bytes = measure(arguments, self.options.threads)
        lines = update_metrics(save_dir)
        shutil.rmtree(save_dir)
        if lines[-1]["tokens_seen"] != sum(self.tokens):
            sys.exit(f"{self.layout}: lm-train saw {lines[-1]['tokens_seen']} tokens, not {sum(self.tokens)}")
        seconds = [tokens / line["throughput_tokens"] for tokens, line in zip(self.tokens, lines, strict=True)]
        return Run([line["loss"] for line in lines], sum(seconds[1:]), peak_bytes)

    def run_pytorch(self, compiled):
        job = self.model_folder.with_name("job.json")
        updates = [sequences_of(update) for update in self.updates]
        settings = {**self.common_settings(), "compiled": compiled, "model": str(self.model_folder), "updates": updates}
        job.write_text(json.dumps(settings))
        output, peak_bytes = measure([*PYTORCH_TRAINER, "train", job], self.options.threads)
        result = json.loads(output)
        return Run(result["losses"], sum(result["seconds"][1:]), peak_bytes)


def typical_sample(options, folder):
    """Starts where the timed pad rows have the usual padding: 16 rows of C4 may have 2%, where its average is 23%."""
    warm_up, timed = options.total_batch_size, options.updates * options.total_batch_size
    survey = folder / "survey"
    survey.mkdir()
    documents = c4_sample(options.c4_file, SURVEYED_DOCUMENTS, options.tokenizer, survey).documents
    lengths = [min(len(document), options.max_length) for document in documents]
    usual = fmean(lengths)
    starts = range(warm_up, len(lengths) // 2 - timed)
    start = min(starts, key=lambda first: abs(fmean(lengths[first : first + timed]) - usual), default=warm_up)
    # A document fills one pad row, or nearly always more than 64 tokens of a stream row.
    count = (warm_up + timed) * (options.max_length // 64 + 1)
    return c4_sample(options.c4_file, count, options.tokenizer, folder, skip=start - warm_up)


def compare(workload, config, round_index):
    """One round's figures for one layout, by the name that the report gives them."""
    options = workload.options
    product_rate = json.loads(run("product_rate", "--threads", options.threads).stdout)["gflops"]
    peers = {peer: partial(workload.run_pytorch, peer == COMPILED) for peer in options.peers}
    runs = take_turns({OURS: workload.run_lmsuite, **peers}, round_index)
    ours = runs[OURS]

    differences = [abs(a - b) for peer in peers for a, b in zip(ours.losses, runs[peer].losses, strict=True)]
    if not all(difference <= LOSS_TOLERANCE[options.dtype] for difference in differences):
        sys.exit(f"{workload.layout}: the work differs. Losses: { {side: runs[side].losses for side in runs} }")
    lengths = [len(sequence) - 1 for sequence in sequences_of(workload.timed_rows)]
    model_rate = model_flops(config, lengths) / ours.seconds / 1e9
    return {
        **{f"{side}, real tokens/s": workload.timed_tokens / runs[side].seconds for side in runs},
        **{f"speed, {OURS} / {peer}": runs[peer].seconds / ours.seconds for peer in peers},
        **{f"{side}, peak resident MiB": runs[side].peak_bytes / 2**20 for side in runs},
        **{f"memory, {OURS} / {peer}": ours.peak_bytes / runs[peer].peak_bytes for peer in peers},
        "model rate, GFLOP/s": model_rate,
        "product rate in fp32, GFLOP/s": product_rate,
        EFFICIENCY: model_rate / product_rate,
        "largest loss difference": max(differences),
    }


def parse_options():
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_data_arguments(parser)
    add = parser.add_argument
    add("--model_config", type=Path, default=ROOT / "configs/llama_60m.json", help="the model")
    add("--dtype", choices=LOSS_TOLERANCE, default="float32", help="the compute type")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="for each side")
    add("--max_length", type=positive, default=256, help="tokens in a sequence")
    add("--batch_size", type=positive, default=16, help="sequences in a micro-batch")
    add("--total_batch_size", type=positive, default=16, help="sequences in a step")
    add("--updates", type=positive, default=3, help="timed steps in a run, after one to warm up")
    add("--rounds", type=positive, default=3, help="runs of each side in each layout")
    add("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="those to measure")
    add("--peers", nargs="+", choices=[EAGER, COMPILED], default=[EAGER, COMPILED], help="PyTorch's forms to run")
    options = parser.parse_args()
    options.c4_file = find_c4_file(parser, options)
    return options


def main():
    options = parse_options()
    config = json.loads(options.model_config.read_text())
    with tempfile.TemporaryDirectory(prefix="lmsuite-bench-") as name:
        folder = Path(name)
        sample = typical_sample(options, folder)
        initialise = [*PYTORCH_TRAINER, "initialise", options.model_config, folder / "model"]
        model = json.loads(measure(initialise, options.threads)[0])
        print(f"{options.model_config.stem}, {options.dtype}, AdamW, {options.threads} threads")
        print(f"{options.total_batch_size} sequences of {options.max_length} a step, {options.batch_size} at a time")
        print(f"{options.rounds} rounds of {options.updates} timed steps")
        print(f"{model['versions']}, {model['attention']} attention", flush=True)

        rounds = {Workload(options, layout, sample, folder / "model"): [] for layout in options.layouts}
        for index in range(options.rounds):
            for workload, figures in rounds.items():
                print(f"round {index + 1}, {workload.layout}", file=sys.stderr)
                figures.append(compare(workload, config, index))
    efficiency = {EFFICIENCY: Target("at least", 0.9)} if config["hidden_size"] >= LEAST_WIDTH_FOR_EFFICIENCY else {}
    for workload, figures in rounds.items():
        padding = 1 - workload.timed_tokens / (len(workload.timed_rows) * options.max_length)
        targets = TARGETS[workload.layout] | efficiency if options.dtype == "float32" else {}
        report(f"{workload.layout} layout, {padding:.0%} padding", figures, targets)


if __name__ == "__main__":
    main()
