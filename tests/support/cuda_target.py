"""Where the tests of tests/gpu run: on this machine's GPUs, or with LMSUITE_EMULATED=1 on the emulator."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from itertools import cycle, product

import pytest

from support import emulated
from support.programs import BUILD, FULL

EMULATED = os.environ.get("LMSUITE_EMULATED") == "1"
THREAD_ORDERS = ["forward", "reverse"]
STREAM_ORDERS = {"forward": "late", "reverse": "early"}


@cache
def visible_gpus():
    """As CUDA_VISIBLE_DEVICES names them."""
    if EMULATED:
        return ["0", "1", "2"]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name]
    if not shutil.which("nvidia-smi"):
        return ["0"] if os.path.exists("/dev/nvidiactl") else []
    lines = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.splitlines()
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in lines))]


@dataclass
class Target:
    order: str | None = None  # of the emulator's threads, which also picks its streams'; None on a GPU

    def prefix(self, ranks=1, **knobs):
        """What goes before a program. Where there are too few GPUs, ranks share them. Knobs are the emulator's."""
        if self.order:
            return emulated.prefix(order=self.order, streams=STREAM_ORDERS[self.order], devices=ranks, **knobs)
        words = ["env", f"CUDA_VISIBLE_DEVICES={','.join(visible_gpus())}"]
        if ranks > len(visible_gpus()):
            real = os.environ.get("LMSUITE_CUDA_MODULE", BUILD / "lib/lmsuite-cuda.so")
            words += [f"LMSUITE_REAL_CUDA_MODULE={real}", f"LMSUITE_CUDA_MODULE={BUILD}/tests/gpu/shared-card.so"]
        return words

    def launch(self, ranks=1, **knobs):
        """For SmallRun.train."""
        return {"device": "cuda", "ranks": ranks, "prefix": self.prefix(ranks, **knobs)}


def on_targets(names, cases, sample, both_orders=True):
    """Parametrises `target` and `names`. A GPU takes every case. The emulator takes those of `sample`, in alternate
    thread orders, or with LMSUITE_FULL=1 every case, in both unless `both_orders` is false."""
    if not EMULATED:
        pairs = product([None], cases)
    elif FULL and both_orders:
        pairs = product(THREAD_ORDERS, cases)
    else:
        pairs = zip(cycle(THREAD_ORDERS), cases if FULL else sample)
    parameters = []
    for order, case in pairs:
        values = case if isinstance(case, tuple) else (case,)
        parameters.append(pytest.param(Target(order), *values, id="-".join([order or "gpu", *map(str, values)])))
    return pytest.mark.parametrize(f"target, {names}", parameters)


if __name__ == "__main__":  # scripts/gpu-check.sh runs a program on the emulator so
    os.execvp("env", [*emulated.prefix(), *sys.argv[1:]])
