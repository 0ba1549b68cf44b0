"""Runs every CPU benchmark with its peers, and then lists the targets that were missed.

The exit status is 1 if a benchmark failed. A missed target is a result, and no failure.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from support.programs import ROOT


def training(model, *options):
    return ["train_speed", "--model_config", ROOT / f"configs/{model}.json", *options]


def rows(count):
    return [f"--batch_size={count}", f"--total_batch_size={count}"]


BENCHMARKS = {
    "llama_9m": training("llama_9m"),
    "llama_60m": training("llama_60m"),
    "llama_350m": training("llama_350m", *rows(8), "--updates=1"),
    "length_2048": training("llama_60m", "--max_length=2048", *rows(2), "--updates=2"),
    **{name: [f"{name}_speed"] for name in ("scaling", "saving", "projection", "eval", "tokenize", "shard")},
    "optimizers": ["optimizer_speed"],
}
if "avx512_bf16" in Path("/proc/cpuinfo").read_text():  # elsewhere neither side has a use for bf16
    BENCHMARKS["bf16"] = training("llama_60m", "--dtype=bfloat16")


def misses_of(name, module, *options):
    """Passes its output on. Gives its lines that miss a target, each with its table's title; None if it failed."""
    misses, title = [], ""
    arguments = [sys.executable, "-u", "-m", f"bench.{module}", *options]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            if "MISSED" in line:
                misses.append(f"{name}{title}: {' '.join(line.split())}")
            elif line.split()[-3:] == ["median", "lowest", "highest"]:
                title = ", " + line.rpartition("median")[0].strip()
    return misses if process.returncode == 0 else None


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench.sh all", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS), help="those to run")
    results = {}
    for name in parser.parse_args().only:
        print(f"\n== {name}", flush=True)
        results[name] = misses_of(name, *BENCHMARKS[name])
    missed = [line for misses in results.values() for line in misses or []]
    print(f"\n== Lines with a missed target: {len(missed)}", *missed, sep="\n")
    if failed := [name for name, misses in results.items() if misses is None]:
        sys.exit(f"failed, and so not measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
