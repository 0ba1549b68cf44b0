"""Compares lm-train on one GPU with PyTorch, eager and compiled: bf16 AdamW on the same C4 rows, from the same weights.

Each side is a process of its own, and its warm-up updates are not timed. The exit status is 1 if a side fails, if the
sides' losses show that their work differs, or if a target is missed.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from bench.common import CONSTANT_RATE, PYTORCH_TRAINER, add_data_arguments, find_c4_file, positive
from bench.gpu_runs import DOCUMENTS, MAX_LENGTH, TOTAL_BATCH_SIZE, RunFailed, first_updates
from support.programs import ROOT
from support.rows import count_tokens, pad_rows, sequences_of
from support.samples import tokenize_leading_documents
from support.tokenizing import read_documents

LR = 1e-4  # low enough for llama_1b with no warm-up
FIRST_LOSS_TOLERANCE = 0.02

# Rows in a micro-batch: the most that eager PyTorch should fit in 80 GB. A side that runs out of memory halves it.
BATCH_SIZES = {"llama_60m": 256, "llama_350m": 128, "llama_1b": 64}
OTHER_BATCH_SIZE = 128
OUT_OF_MEMORY = "CUDA out of memory|a rank needs|cannot allocate"

OURS, EAGER, COMPILED = "lm-train", "PyTorch, eager", "PyTorch, compiled"
H100_TOKEN_RATES = {"llama_60m": 1_100_000, "llama_350m": 200_000, "llama_1b": 65_000}
H100_RATIOS = {EAGER: 2, COMPILED: 1}


@dataclass
class Run:
    losses: list[float]
    seconds: list[float]
    device_bytes: int
    card: str | None = None


def output_of(arguments):
    result = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise RunFailed(f"{result.stderr}exit status {result.returncode}")
    return json.loads(result.stdout.splitlines()[-1])


class Workload:
    """The updates, and the ways to run them."""

    def __init__(self, options, folder):
        self.options, self.folder = options, folder
        self.data, _ = tokenize_leading_documents(options.c4_file, DOCUMENTS, options.tokenizer, folder)
        rows = cycle(pad_rows(read_documents(self.data), options.max_length))
        self.updates = [list(islice(rows, options.total_batch_size)) for _ in range(options.warm_up + options.updates)]
        self.tokens = [count_tokens(update, "pad", options.max_length) for update in self.updates]
        self.timed_tokens = sum(self.tokens[options.warm_up :])
        self.settings = {"layout": "pad", "dtype": "bfloat16", "lr": LR, "weight_decay": 0}
        self.settings |= {name: getattr(options, name) for name in ("device", "threads", "max_length")}

    def save_first_weights(self):
        """Returns a description of the model and of PyTorch."""
        choices = ["--device", self.options.device, "--dtype", self.settings["dtype"]]
        return output_of([*PYTORCH_TRAINER, "initialise", self.options.model_config, self.folder / "model", *choices])

    def run_lmsuite(self, batch_size):
        settings = {**self.settings, **CONSTANT_RATE, "init_from": self.folder / "model", "data_path": self.data}
        settings |= {"num_training_steps": "1M", "batch_size": batch_size}
        settings |= {"total_batch_size": self.options.total_batch_size}
        arguments = [f"--{name}={value}" for name, value in settings.items()]
        run = first_updates(len(self.updates), self.folder / "run", arguments)
        if run.tokens() != self.tokens:
            raise RunFailed(f"it saw {sum(run.tokens())} tokens, not {sum(self.tokens)}")
        losses = [line["loss"] for line in run.lines]
        return Run(losses, run.seconds(), run.card and run.lines[-1]["max_memory"], run.card)

    def run_pytorch(self, batch_size, compiled):
        job = self.folder / "job.json"
        settings = {
            **self.settings,
            "batch_size": batch_size,
            "compiled": compiled,
            "model": str(self.folder / "model"),
        }
        job.write_text(json.dumps({**settings, "updates": [sequences_of(update) for update in self.updates]}))
        return Run(**output_of([*PYTORCH_TRAINER, "train", job]))

    def token_rate(self, run):
        return self.timed_tokens / sum(run.seconds[self.options.warm_up :])


def run_within_memory(side, batch_size):
    """Returns the run and the micro-batch that it took."""
    while True:
        try:
            return side(batch_size), batch_size
        except RunFailed as failure:
            if batch_size == 1 or not re.search(OUT_OF_MEMORY, str(failure)):
                raise
            batch_size //= 2


def run_sides(workload):
    """Prints each side's row as it ends, so that a run which is cut short still shows some. Returns runs and faults."""
    sides = {
        OURS: workload.run_lmsuite,
        EAGER: partial(workload.run_pytorch, compiled=False),
        COMPILED: partial(workload.run_pytorch, compiled=True),
    }
    runs, faults = {}, []
    print(f"\n{'':<18}{'real tokens/s':>15}{'micro-batch':>13}{'GPU GiB':>9}{'first loss':>12}{'last loss':>11}")
    for name, side in sides.items():
        try:
            run, batch_size = run_within_memory(side, workload.options.batch_size)
        except RunFailed as failure:
            print(f"{name} failed:\n{failure}")
            faults.append(f"{name} failed")
            continue
        runs[name] = run
        memory = f"{run.device_bytes / 2**30:.1f}" if run.device_bytes else "-"
        losses = f"{run.losses[0]:>12.3f}{run.losses[-1]:>11.3f}"
        print(f"{name:<18}{workload.token_rate(run):>15,.0f}{batch_size:>13}{memory:>9}{losses}")
    return runs, faults


def loss_faults(runs):
    """Later losses may differ: PyTorch's weights and moments are bf16, and lm-train's are fp32."""
    for name, run in runs.items():
        if not (all(map(math.isfinite, run.losses)) and run.losses[-1] < run.losses[0]):
            yield f"{name} did not learn"
        if OURS in runs and not abs(run.losses[0] - runs[OURS].losses[0]) <= FIRST_LOSS_TOLERANCE:
            yield f"the first loss of {name} is not {OURS}'s"


def compare(rates, target_rate):
    """Prints lm-train's standing, against the targets unless `target_rate` is None. Returns those that it missed."""
    ours = rates[OURS]
    figures = [(f"{OURS}, real tokens/s", ours, target_rate, ",.0f")]
    figures += [(f"{OURS} / {peer}", ours / rates[peer], H100_RATIOS[peer], ".2f") for peer in rates if peer != OURS]
    missed = []
    print()
    for name, value, target, form in figures:
        line = f"{name:<30}{value:>12{form}}"
        if target_rate is not None:
            line += f"   target {target:{form}}: {'met' if value >= target else 'MISSED'}"
            missed += [] if value >= target else [f"missed the target for {name}"]
        print(line)
    return missed


def target_rate_for(card, options):
    standard = (options.max_length, options.total_batch_size) == (MAX_LENGTH, TOTAL_BATCH_SIZE)
    return H100_TOKEN_RATES.get(options.model_config.stem) if standard and re.search(r"\bH100\b", card or "") else None


def parse_options():
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh --device cuda",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_data_arguments(parser)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the benchmark, given a tiny model")
    add("--model_config", type=Path, default=ROOT / "configs/llama_60m.json", help="the model")
    add("--threads", type=positive, default=min(8, len(os.sched_getaffinity(0))), help="on the CPU, for each side")
    add("--max_length", type=positive, default=MAX_LENGTH, help="tokens in a row")
    add("--batch_size", type=positive, help="rows in a micro-batch, at most; by default it depends on the model")
    add("--total_batch_size", type=positive, default=TOTAL_BATCH_SIZE, help="rows in an update")
    add("--warm_up", type=positive, default=3, help="updates that are not timed")
    add("--updates", type=positive, default=10, help="timed updates")
    options = parser.parse_args()
    options.c4_file = find_c4_file(parser, options)
    usual_size = BATCH_SIZES.get(options.model_config.stem, OTHER_BATCH_SIZE)
    options.batch_size = min(options.batch_size or usual_size, options.total_batch_size)
    return options


def main():
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="lmsuite-bench-") as folder:
        workload = Workload(options, Path(folder))
        try:
            model = workload.save_first_weights()
        except RunFailed as failure:
            sys.exit(f"{failure}\nPyTorch cannot make the model on {options.device}")
        padding = 1 - workload.timed_tokens / (options.updates * options.total_batch_size * options.max_length)
        print(f"{options.model_config.stem}, bf16, AdamW, pad layout of {options.max_length} ({padding:.0%} padding)")
        print(f"{options.updates} timed updates of {options.total_batch_size} rows, after {options.warm_up} to warm up")
        print(model["versions"])
        runs, faults = run_sides(workload)
    faults += loss_faults(runs)
    if OURS in runs:
        card = runs[OURS].card
        target_rate = target_rate_for(card, options)
        faults += compare({name: workload.token_rate(run) for name, run in runs.items()}, target_rate)
        print(f"\nMeasured on {card or 'the CPU, as a rehearsal'}.")
        if target_rate is None:
            print(f"No target applies: they are for {', '.join(H100_TOKEN_RATES)} on an H100, with the default rows.")
    if faults:
        sys.exit("; ".join(faults))


if __name__ == "__main__":
    main()
