"""Compares lm-train on one GPU with three PyTorch trainers: bf16 AdamW on the same C4 rows, from the same weights.

The eager and the compiled peer compute on padding. The strongest peer has none, because it takes the stream layout,
and so lm-train is timed in both layouts. Each side is a process of its own, and its warm-up steps are not timed.
The exit status is 1 if a side fails, if the sides' losses show that their work differs, or if a target is missed.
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
from bench.gpu_runs import (
    DOCUMENTS,
    H100_TOKEN_RATES,
    MAX_LENGTH,
    TOTAL_BATCH_SIZE,
    RunFailed,
    first_updates,
    is_h100,
    target_rate_for,
)
from support.programs import ROOT
from support.rows import count_tokens, make_rows, sequences_of
from support.samples import tokenize_leading_documents
from support.tokenizing import read_documents

DTYPE = "bfloat16"
LR = 1e-4  # low enough for llama_1b with no warm-up
FIRST_LOSS_TOLERANCE = 0.02

# A micro-batch has the most tokens that eager PyTorch should fit in 80 GB. A side that runs out of memory halves it.
MICRO_BATCH_TOKENS = {"llama_60m": 65536, "llama_350m": 32768, "llama_1b": 16384}
OTHER_MICRO_BATCH_TOKENS = 32768
OUT_OF_MEMORY = "CUDA out of memory|a rank needs|cannot allocate"

OURS = {"pad": "lm-train, pad", "stream": "lm-train, stream"}
EAGER, COMPILED, STRONGEST = "PyTorch, eager", "PyTorch, compiled", "PyTorch, strongest"
H100_RATIO_TO_STRONGEST = 1.2


@dataclass
class Run:
    layout: str
    token_rate: float
    losses: list[float]
    device_bytes: int | None = None
    card: str | None = None
    attention: str | None = None  # This is the back end of SDPA that the strongest peer took.


def output_of(arguments):
    result = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise RunFailed(f"{result.stderr}exit status {result.returncode}")
    return json.loads(result.stdout.splitlines()[-1])


class Workload:
    """The steps in one layout, and the ways to run them."""

    def __init__(self, options, folder, data, layout):
        self.options, self.folder, self.data, self.layout = options, folder, data, layout
        rows = cycle(make_rows(read_documents(data), layout, options.max_length))
        self.updates = [list(islice(rows, options.total_batch_size)) for _ in range(options.warm_up + options.updates)]
        self.tokens = [count_tokens(update, layout, options.max_length) for update in self.updates]
        self.timed_tokens = sum(self.tokens[options.warm_up :])
        self.settings = {"layout": layout, "dtype": DTYPE, "lr": LR, "weight_decay": 0}
        self.settings |= {name: getattr(options, name) for name in ("device", "threads", "max_length")}

    def token_rate(self, seconds):
        return self.timed_tokens / sum(seconds[self.options.warm_up :])

    def run_lmsuite(self, batch_size):
        settings = {**self.settings, **CONSTANT_RATE, "init_from": self.folder / "model", "data_path": self.data}
        settings |= {"num_training_steps": "1M", "batch_size": batch_size}
        settings |= {"total_batch_size": self.options.total_batch_size}
        arguments = [f"--{name}={value}" for name, value in settings.items()]
        run = first_updates(len(self.updates), self.folder / "run", arguments)
        if run.tokens() != self.tokens:
            raise RunFailed(f"it saw {sum(run.tokens())} tokens, not {sum(self.tokens)}")
        losses, device_bytes = [line["loss"] for line in run.lines], run.card and run.lines[-1]["max_memory"]
        return Run(self.layout, self.token_rate(run.seconds()), losses, device_bytes, run.card)

    def run_pytorch(self, batch_size, peer):
        job = self.folder / "job.json"
        settings = {**self.settings, "batch_size": batch_size, "model": str(self.folder / "model")}
        settings |= {"compiled": peer != EAGER, "strongest": peer == STRONGEST}
        job.write_text(json.dumps({**settings, "updates": [sequences_of(update) for update in self.updates]}))
        result = output_of([*PYTORCH_TRAINER, "train", job])
        return Run(self.layout, self.token_rate(result.pop("seconds")), **result)


def run_within_memory(side, batch_size):
    """Returns the run and the micro-batch that it took."""
    while True:
        try:
            return side(batch_size), batch_size
        except RunFailed as failure:
            if batch_size == 1 or not re.search(OUT_OF_MEMORY, str(failure)):
                raise
            batch_size //= 2


def run_sides(chosen, stream, batch_size):
    """Returns the runs and the faults. The sides that have targets come first, and each row is printed as its side
    ends, so that a run which is cut short still shows the most."""
    sides = {OURS[workload.layout]: workload.run_lmsuite for workload in (chosen, stream)}
    sides[STRONGEST] = partial(stream.run_pytorch, peer=STRONGEST)
    sides |= {peer: partial(chosen.run_pytorch, peer=peer) for peer in (EAGER, COMPILED)}
    runs, faults = {}, []
    print(f"\n{'':<18}{'real tokens/s':>15}{'micro-batch':>13}{'GPU GiB':>9}{'first loss':>12}{'last loss':>11}")
    for name, side in sides.items():
        try:
            run, rows = run_within_memory(side, batch_size)
        except RunFailed as failure:
            print(f"{name} failed:\n{failure}")
            faults.append(f"{name} failed")
            continue
        runs[name] = run
        memory = f"{run.device_bytes / 2**30:.1f}" if run.device_bytes else "-"
        losses = f"{run.losses[0]:>12.3f}{run.losses[-1]:>11.3f}"
        note = f"   {run.attention} attention" if run.attention else ""
        print(f"{name:<18}{run.token_rate:>15,.0f}{rows:>13}{memory:>9}{losses}{note}")
    return runs, faults


def loss_faults(runs):
    """Later losses may differ, because two of the peers keep their weights and moments in bf16."""
    for name, run in runs.items():
        if not (all(map(math.isfinite, run.losses)) and run.losses[-1] < run.losses[0]):
            yield f"{name} did not learn"
        ours = runs.get(OURS[run.layout])
        if ours and not abs(run.losses[0] - ours.losses[0]) <= FIRST_LOSS_TOLERANCE:
            yield f"the first loss of {name} is not lm-train's"


def compare(runs, target_rate, target_ratio):
    """Prints lm-train's rate, and its ratio to each peer in that peer's layout. Returns the targets that it missed."""
    ours = {layout: runs[name].token_rate for layout, name in OURS.items() if name in runs}
    figures = [("lm-train, real tokens/s", ours["pad"], target_rate, ",.0f")] if "pad" in ours else []
    for peer, target in ((STRONGEST, target_ratio), (EAGER, None), (COMPILED, None)):
        if peer in runs and runs[peer].layout in ours:
            figures.append((f"lm-train / {peer}", ours[runs[peer].layout] / runs[peer].token_rate, target, ".2f"))
    missed = []
    print()
    for name, value, target, form in figures:
        line = f"{name:<30}{value:>12{form}}"
        if target is not None:
            line += f"   target {target:{form}}: {'met' if value >= target else 'MISSED'}"
            missed += [] if value >= target else [f"missed the target for {name}"]
        print(line)
    return missed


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
    add("--layout", choices=list(OURS), default="pad", help="of the eager and the compiled peer")
    add("--max_length", type=positive, default=MAX_LENGTH, help="tokens in a sequence")
    add("--batch_size", type=positive, help="sequences in a micro-batch, at most; by default it depends on the model")
    add("--total_batch_size", type=positive, default=TOTAL_BATCH_SIZE, help="sequences in a step")
    add("--warm_up", type=positive, default=3, help="steps that are not timed")
    add("--updates", type=positive, default=10, help="timed steps")
    options = parser.parse_args()
    options.c4_file = find_c4_file(parser, options)
    usual_tokens = MICRO_BATCH_TOKENS.get(options.model_config.stem, OTHER_MICRO_BATCH_TOKENS)
    usual_size = max(1, usual_tokens // options.max_length)
    options.batch_size = min(options.batch_size or usual_size, options.total_batch_size)
    return options


def main():
    options = parse_options()
    model, rows, length = options.model_config.stem, options.total_batch_size, options.max_length
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="lmsuite-bench-") as name:
        folder = Path(name)
        data, _ = tokenize_leading_documents(options.c4_file, DOCUMENTS, options.tokenizer, folder)
        chosen, stream = (Workload(options, folder, data, layout) for layout in (options.layout, "stream"))
        initialise = [*PYTORCH_TRAINER, "initialise", options.model_config, folder / "model"]
        try:
            versions = output_of([*initialise, "--device", options.device, "--dtype", DTYPE])["versions"]
        except RunFailed as failure:
            sys.exit(f"{failure}\nPyTorch cannot make the model on {options.device}")
        padding = 1 - chosen.timed_tokens / (options.updates * rows * length)
        print(f"{model}, bf16, AdamW, sequence length {length} ({padding:.0%} padding in the {options.layout} layout)")
        print(f"{options.updates} timed steps of {rows} sequences, after {options.warm_up} to warm up")
        print(versions)
        runs, faults = run_sides(chosen, stream, options.batch_size)
    faults += loss_faults(runs)
    cards = [runs[name].card for name in OURS.values() if name in runs]
    if cards:
        target_ratio = H100_RATIO_TO_STRONGEST if is_h100(cards[0]) and model in H100_TOKEN_RATES else None
        faults += compare(runs, target_rate_for(cards[0], model, length, rows), target_ratio)
        print(f"\nMeasured on {cards[0] or 'the CPU, as a rehearsal'}.")
        if target_ratio is None:
            print(f"No target applies: they are for {', '.join(H100_TOKEN_RATES)} on an H100.")
    if faults:
        sys.exit("; ".join(faults))


if __name__ == "__main__":
    main()
