"""lm-shard's speed beside a plain copy, its memory at two sizes, and what opening a dataset of C4's size costs."""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from support.results import update_metrics
from support.small_run import SmallRun
from support.sparse_c4 import SparseC4, measured_run
from support.token_files import END, random_tokens, shard, write_bare

MEAN_LENGTH = 480  # C4's, under T5
MAX_LENGTH, ROWS = 48, 4


def timed(work, *arguments):
    """Its result, the time that passed, and the processor time of the programs that it ran."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    result = work(*arguments)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return result, seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def make_input(folder, megabytes):
    """An indexed dataset, made of one random 100 MB over and over."""
    bare = write_bare(folder / "seed.bin", random_tokens(50_000_000, MEAN_LENGTH))
    size = ["--tokens", megabytes * 500_000, "--max_epochs", 1000]
    shard("--output", folder / "in" / "in.h5", "--eos_token_id", END, "--shuffle=false", *size, bare)
    return folder / "in" / "in.h5"


def forget(folder):
    """Drops the files from the page cache."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy(source, target):
    subprocess.run(["cp", "-r", "--reflink=never", source, target], check=True)
    subprocess.run(["sync", *target.iterdir()], check=True)


def compare_with_copying(folder, options):
    print(f"| Input | Run | MB/s | Time, to a copy's | CPU seconds | Peak memory |\n{'|---' * 6}|")
    for megabytes in (options.megabytes // 10, options.megabytes):
        source, target = make_input(folder, megabytes), folder / "out"
        sharding = ["--output", target / "out.h5", "--memory", options.memory, source]
        runs = {
            "cp and sync": (copy, source.parent, target),
            "--shuffle false": (shard, "--shuffle=false", *sharding),
            f"--memory {options.memory}": (shard, *sharding),
        }
        results = {name: [] for name in runs}
        for _ in range(options.repeats):
            for name, work in runs.items():
                forget(source.parent)
                results[name].append(timed(*work))
                shutil.rmtree(target)
        seconds = {name: statistics.median(result[1] for result in found) for name, found in results.items()}
        for name, found in results.items():
            memory = f"{max(result[0]['max_memory'] for result in found) / 2**20:.0f} MiB" if found[0][0] else ""
            speed = f"{megabytes / seconds[name]:.0f} | {seconds[name] / seconds['cp and sync']:.2f}"
            print(f"| {megabytes} MB | {name} | {speed} | {statistics.median(r[2] for r in found):.2f} | {memory} |")


def open_c4(folder):
    """Whole runs of lm-train with a tiny model, so each figure bounds that of the opening."""
    (folder / "c4").mkdir()
    small, c4 = SmallRun(folder), SparseC4(folder / "c4")
    print(f"\n| Layout | Run of one step on 175B tokens | Seconds | Read | Peak memory |\n{'|---' * 5}|")
    for layout in ("pad", "pack", "stream"):
        c4.prepare_rows(layout, MAX_LENGTH, 0, range(2 * ROWS))
        options = {"data_path": c4.path, "layout": layout, "seed": 0, "total_batch_size": ROWS}
        for update, name in enumerate(["start", "resume"], 1):
            arguments = small.arguments(folder / layout, options | {"max_length": MAX_LENGTH, "stop_after": update})
            os.sync()
            forget(c4.path.parent)
            (_, read), seconds, _ = timed(lambda words: measured_run("lm-train", *words, status=75), arguments)
            memory = update_metrics(folder / layout)[-1]["max_memory"]
            print(f"| {layout} | {name} | {seconds:.2f} | {read / 1e6:.0f} MB | {memory / 1e6:.0f} MB |")


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench.sh shard", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=4000, help="of the larger input; the smaller has a tenth")
    parser.add_argument("--memory", default="256M", help="lm-shard's bound")
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    parser.add_argument("--folder", type=Path, help="on the disk to measure, with room for twice the larger input")
    options = parser.parse_args()
    if not (10 <= options.megabytes <= 100_000 and options.repeats >= 1):
        parser.error("--megabytes goes from 10 to 100000, and --repeats from 1")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        compare_with_copying(Path(folder), options)
        open_c4(Path(folder))


if __name__ == "__main__":
    main()
