"""Times each method on one GPU beside AdamW, at llama_60m in bf16 on C4.

The methods are the recipes at that size, and every registered optimizer that none of them uses. Steps that refresh a
projector are not timed with the rest. Options that this program does not know go to lm-train. The exit status is 1 if
a method fails, or on an H100 misses its target.
"""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench.common import add_data_arguments, positive
from bench.gpu_runs import RunFailed, data_arguments, first_updates, is_h100
from support.methods import registered
from support.programs import ROOT

WARM_UP = 2
BASELINE = "full_rank"
RANK = 128  # The recipes have this rank at llama_60m.
LENGTH = 256  # Tokens a second compare only at one sequence length, and one recipe has another than the baseline.
# On an H100, an optimizer must reach this share of AdamW's tokens a second.
TARGET, OTHER_TARGETS = 0.95, {"muon": 0.90}


@dataclass
class Method:
    arguments: list[str]
    target: float | None


def all_methods():
    """Returns them by name, with AdamW first. A recipe that only changes the form of the layers has no target."""
    methods, covered = {BASELINE: None}, set()
    for path in sorted(ROOT.glob("configs/recipes/*_60m.json")):
        optimizer = json.loads(path.read_text())["options"].get("optimizer", "adamw")
        target = None if optimizer in ("adam", "adamw") else OTHER_TARGETS.get(optimizer, TARGET)
        methods[path.stem.removesuffix("_60m")] = Method(["--recipe", path.stem, f"--max_length={LENGTH}"], target)
        covered |= {optimizer} if target else set()
    for optimizer in registered("optimizer"):
        if optimizer not in covered | {"adamw"}:
            arguments = ["--recipe", f"{BASELINE}_60m", "--optimizer", optimizer, f"--rank={RANK}"]
            methods[optimizer] = Method(arguments, OTHER_TARGETS.get(optimizer, TARGET))
    return methods


def verdict(share, target, card):
    if target is None or not is_h100(card):
        return ""
    return f"   target {target:.2f}: {'met' if share >= target else 'MISSED'}"


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench.sh methods", description=__doc__, allow_abbrev=False)
    add_data_arguments(parser, positional=False)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses it, on a tiny model")
    parser.add_argument("--updates", type=positive, default=20, help="timed steps (default: %(default)s)")
    options, passed_on = parser.parse_known_args()
    rates, faults = {}, []
    print(f"{'':<28}{'real tokens/s':>15}{'of AdamW':>10}{'GiB':>7}{'refresh, s':>12}", flush=True)
    with tempfile.TemporaryDirectory(prefix="lmsuite-bench-") as folder:
        common = [*data_arguments(parser, options, Path(folder)), *passed_on]
        for name, method in all_methods().items():
            try:
                run = first_updates(WARM_UP + options.updates, Path(folder) / "run", [*method.arguments, *common])
            except RunFailed as failure:
                print(f"{name} failed:\n{failure}", flush=True)
                faults.append(f"{name} failed")
                continue
            rate = rates[name] = run.token_rate(WARM_UP)
            refresh = f"{run.lines[0]['refresh_seconds']:.2f}" if "refresh_seconds" in run.lines[0] else "-"
            share, memory = rate / rates.get(BASELINE, math.nan), run.lines[-1]["max_memory"] / 2**30
            judged = verdict(share, method.target, run.card)
            print(f"{name:<28}{rate:>15,.0f}{share:>10.3f}{memory:>7.1f}{refresh:>12}{judged}", flush=True)
            faults += [f"{name} missed its target"] if judged.endswith("MISSED") else []
    if rates:
        print(f"\nMeasured on {run.card or 'the CPU, as a rehearsal'}.", flush=True)
    if faults:
        sys.exit("; ".join(faults))


if __name__ == "__main__":
    main()
