"""Runs the programs on the CUDA emulator: run(program, ..., prefix=emulated.prefix(order="reverse")).

tests/emulator/machine/settings.h lists the knobs. From a shell, the same is:

    LMSUITE_CUDA_MODULE=build/tests/emulator/emulated-cuda.so LD_PRELOAD=$(cat build/tests/emulator/preload.txt) \\
        build/bin/lm-train --self_test --device cuda
"""

import json
from pathlib import Path

import pytest

from support.programs import BUILD

FOLDER = BUILD / "tests" / "emulator"
MODULE = FOLDER / "emulated-cuda.so"
FAULT = 70  # the exit status when the emulator or a sanitizer finds one

KNOBS = {"order", "streams", "races", "trace", "patience", "failing_launch", "failing_eigh", "failing_rank", "abort"}
KNOBS |= {"devices", "multiprocessors", "capability", "memory", "driver", "outage", "sums"}


def prefix(module=MODULE, visible=None, **knobs):
    """What goes before a program. A knob sets LMSUITE_EMULATE_<KNOB>, and `visible` sets CUDA_VISIBLE_DEVICES.

    Skips the test where the emulator cannot be built.
    """
    assert set(knobs) <= KNOBS, knobs
    preload = FOLDER / "preload.txt"
    if not preload.exists():
        pytest.skip("needs the CUDA toolkit, and g++ with its sanitizers")
    settings = {
        "LMSUITE_CUDA_MODULE": module,
        "LD_PRELOAD": preload.read_text(),  # AddressSanitizer must be there from the start
        "ASAN_OPTIONS": f"exitcode={FAULT}:intercept_tls_get_addr=0",  # see tests/CMakeLists.txt
        "UBSAN_OPTIONS": f"exitcode={FAULT}:print_stacktrace=1",
        "CUDA_VISIBLE_DEVICES": visible,
        **{f"LMSUITE_EMULATE_{knob.upper()}": value for knob, value in knobs.items()},
    }
    assignments = [f"{name}={value}" for name, value in settings.items() if value is not None]
    return ["env", "-u", "CUDA_VISIBLE_DEVICES", *assignments]


def read_trace(path, rank=0):
    """One dictionary for each event of a run with `trace=path`, in the order of the calls."""
    return [json.loads(line) for line in Path(f"{path}.{rank}").read_text().splitlines()]
