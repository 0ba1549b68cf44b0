"""Times each method on one GPU beside AdamW, at llama_60m in bf16 on C4, with its recipe's settings.

A refresh of projectors falls on the first update, which is not timed with the rest.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from bench.common import add_data_arguments, positive
from bench.gpu_runs import RunFailed, data_arguments, first_updates

WARM_UP = 2
RECIPES = ["full_rank", "galore", "fira", "apollo", "apollo_mini", "golore", "low_rank", "loro", "lora", "relora"]
METHODS = {name: ["--recipe", f"{name}_60m"] for name in [*RECIPES, "sltrain"]}
METHODS |= {
    name: ["--recipe", "full_rank_60m", "--optimizer", name]
    for name in ["adam8bit", "adafactor", "muon", "spam_adamw", "stable_spam_adamw"]
}


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench.sh methods", description=__doc__, allow_abbrev=False)
    add_data_arguments(parser, positional=False)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses it, given a tiny batch"
    )
    parser.add_argument("--updates", type=positive, default=8, help="timed updates (default: %(default)s)")
    options, passed_on = parser.parse_known_args()
    rates, failed = {}, []
    print(f"{'':<20}{'real tokens/s':>15}{'of AdamW':>10}{'GiB':>7}{'refresh, s':>12}", flush=True)
    with tempfile.TemporaryDirectory(prefix="lmsuite-bench-") as folder:
        common = [*data_arguments(parser, options, Path(folder)), *passed_on]
        for name, arguments in METHODS.items():
            try:
                run = first_updates(WARM_UP + options.updates, Path(folder) / "run", [*arguments, *common])
                if not all(line["loss"] is not None and math.isfinite(line["loss"]) for line in run.lines):
                    raise RunFailed("its loss is not finite")
            except RunFailed as failure:
                print(f"{name} failed:\n{failure}", flush=True)
                failed.append(name)
                continue
            rate = rates[name] = run.token_rate(WARM_UP)
            refresh = f"{run.lines[0]['refresh_seconds']:.2f}" if "refresh_seconds" in run.lines[0] else "-"
            share, memory = rate / rates.get("full_rank", math.nan), run.lines[-1]["max_memory"] / 2**30
            print(f"{name:<20}{rate:>15,.0f}{share:>10.2f}{memory:>7.1f}{refresh:>12}", flush=True)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
    print(f"\nMeasured on {run.card or 'the CPU, as a rehearsal'}.")


if __name__ == "__main__":
    main()
