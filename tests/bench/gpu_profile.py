"""Shows where an update's time goes on one GPU, kernel by kernel, from CUPTI's record of a real run.

Options that this program does not know go to lm-train, so any model or method can be profiled.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

from bench.common import add_data_arguments, positive
from bench.gpu_runs import RunFailed, data_arguments, first_updates
from support.programs import BUILD

TRACER = BUILD / "tests/gpu/kernel-trace.so"
FLUSH_SECONDS = 0.5  # the tracer writes more often than this
WARM_UP = 2
BOUNDS = "^download$|embed_kernel"
PRODUCTS, IDLE = "cuBLAS's products", "(idle)"


def family_of(symbol):
    """A mangled name has the length of each word before it."""
    if re.search("nvjet|gemm|gemv|splitK", symbol):
        return PRODUCTS
    word = re.match(r"_ZN?L?(\d+)", symbol)
    return symbol[word.end() :][: int(word[1])].removesuffix("_kernel") if word else symbol


def last_downloads(events):
    """Of each update: the one that the next update's embedding follows."""
    marks = [(index, name == "download") for index, (*_, name) in enumerate(events) if re.search(BOUNDS, name)]
    return [index for (index, is_download), (_, is_followed) in pairwise(marks) if is_download and not is_followed]


def profile(trace, updates):
    """Nanoseconds and launches by family, in the last whole updates."""
    events = sorted((int(start), int(end), name) for start, end, name in map(str.split, trace.split("\n")[:-1]))
    downloads = last_downloads(events)
    if len(downloads) <= updates:
        raise RunFailed(f"the trace has {len(downloads)} updates; see that {TRACER.name} finds libcupti")
    first = downloads[-1 - updates]
    nanoseconds, launches, busy_until = Counter(), Counter(), events[first][1]
    for start, end, symbol in events[first + 1 : downloads[-1] + 1]:
        nanoseconds[IDLE] += max(0, start - busy_until)
        nanoseconds[family_of(symbol)] += max(0, end - max(start, busy_until))
        launches[family_of(symbol)] += 1
        busy_until = max(busy_until, end)
    return nanoseconds, launches


def print_table(nanoseconds, launches, updates):
    total = nanoseconds.total()
    print(f"{'an update':<28}{'launches':>10}{'ms':>10}{'share':>8}")
    for name, time in [*nanoseconds.most_common(), ("all", total)]:
        count = launches.total() if name == "all" else launches[name]
        print(f"{name[:27]:<28}{count / updates:>10.0f}{time / updates / 1e6:>10.2f}{time / total:>8.1%}")


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench.sh profile", description=__doc__, allow_abbrev=False)
    add_data_arguments(parser, positional=False)
    parser.add_argument("--recipe", default="full_rank_60m", help="the model and the method (default: %(default)s)")
    parser.add_argument("--updates", type=positive, default=3, help="profiled updates (default: %(default)s)")
    parser.set_defaults(device="cuda")
    options, passed_on = parser.parse_known_args()
    if not TRACER.exists():
        sys.exit(f"{TRACER} is missing; build the tests with a CUDA toolkit that has CUPTI")
    with tempfile.TemporaryDirectory(prefix="lmsuite-bench-") as name:
        folder, trace = Path(name), Path(name) / "trace"
        trace.touch()
        arguments = [*data_arguments(parser, options, folder), "--recipe", options.recipe, *passed_on]
        tracing = ["env", f"CUDA_INJECTION64_PATH={TRACER}", f"LMSUITE_KERNEL_TRACE={trace}"]
        try:
            run = first_updates(WARM_UP + options.updates, folder / "run", arguments, tracing, FLUSH_SECONDS)
            print_table(*profile(trace.read_text(), options.updates), options.updates)
        except RunFailed as failure:
            sys.exit(str(failure))
    print(f"\n{' '.join([options.recipe, *passed_on])} on {run.card}: {run.token_rate(WARM_UP):,.0f} tokens/s, traced")


if __name__ == "__main__":
    main()
