"""One fault at a time goes into a copy of the real back end, and a check that the real one passes must then fail."""

import functools
import json
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
from support import emulated
from support.programs import BUILD, ENVIRONMENT, FULL, ROOT, command

SOURCES = Path("kernels/cuda")
DIFFERS = "FAILED on rank"
SHARED_RACE, STREAM_RACE = "race in shared memory", "race between streams"


class Check(NamedTuple):
    arguments: tuple
    ranks: int = 1
    streams: str = "late"

    def run(self, module):
        prefix = emulated.prefix(module, streams=self.streams, memory=1 << 40)
        line = command(*self.arguments, "--device", "cuda", ranks=self.ranks, prefix=prefix)
        return subprocess.run(line, capture_output=True, text=True, timeout=600, env=ENVIRONMENT)


def self_test(only, dtype="bfloat16", **options):
    return Check(("lm-train", "--self_test", "--self_test_only", only, "--dtype", dtype), **options)


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    check: Check
    saying: str
    built_into: str = ""  # for a header: the one source that is compiled again


FLASH, TRANSFERS = self_test("attention, head of 48"), self_test("upload and download")

SAMPLE = {
    "no barrier in a row's sum": Fault(
        "norm.cu", "__syncthreads();\n    return", "return", self_test("rmsnorm, with a branch"), SHARED_RACE
    ),
    "no wait for a stage's copies": Fault(
        "attention_tiles.cuh",
        "wait_for_copies<Plan::STAGES - 2>();",
        "",
        FLASH,
        "copy_async that it never waited for",
        "attention_forward.cu",
    ),
    "a collective does not wait for its input": Fault(
        "collectives.c",
        " && order(device, cuda->stream, group->computed, group->stream)",
        "",
        self_test("sums for all", ranks=2),
        STREAM_RACE,
    ),
    "nothing waits for a collective": Fault(
        "collectives.c",
        'lm_cuda_check(device, cudaStreamWaitEvent(cuda->stream, end, 0), "ordering streams");',
        "",
        self_test("sums for all", streams="early"),
        STREAM_RACE,
    ),
    "staged bytes are overwritten in flight": Fault(
        "memory.c", "cudaEventSynchronize(staging->drained[staging->half])", "cudaSuccess", TRANSFERS, DIFFERS
    ),
    "a leading dimension is the width": Fault(
        "products.c", "stride = t.stride;", "stride = t.cols;", self_test("matmul, odd"), DIFFERS
    ),
    "a 32-bit index": Fault(
        "launch.cuh",
        "data + row * stride;",
        "data + (int32_t)(row * stride);",
        Check(("far_rows", "swiglu, aligned")),
        "outside every live allocation",
        "layers.cu",
    ),
}

MORE = {
    "no barrier between stages": Fault(
        "attention_tiles.cuh",
        "wait_for_copies<Plan::STAGES - 2>();\n        __syncthreads();",
        "wait_for_copies<Plan::STAGES - 2>();",
        FLASH,
        SHARED_RACE,
        "attention_forward.cu",
    ),
    "too little dynamic shared memory": Fault(
        "attention_forward.cu",
        "FLASH_THREADS, SHARED_BYTES}",
        "FLASH_THREADS, SHARED_BYTES / 2}",
        FLASH,
        "is outside shared memory",
    ),
    "no opt-in to shared memory": Fault(
        "launch.cuh",
        "UNASKED = 48 << 10",
        "UNASKED = 480 << 10",
        self_test("attention, head of 128"),
        "but it may have 49152",
        "attention_forward.cu",
    ),
    "no barrier in a warp's queue": Fault(
        "embedding.cu",
        "__syncwarp();\n        add_matches",
        "add_matches",
        self_test("embed, repeated tokens"),
        SHARED_RACE,
    ),
    "two warps add to one row of the table": Fault(
        "embedding.cu",
        "WARPS + warp, class_mask",
        "WARPS + warp / 2, class_mask",
        self_test("embed, repeated tokens"),
        "race in global memory",
    ),
    "a thread leaves before a barrier": Fault(
        "norm.cu",
        "float squares = 0;",
        "if (row >= rows) return;\nfloat squares = 0;",
        self_test("rmsnorm, odd"),
        "divergent barrier",
    ),
    "a misaligned vector": Fault(
        "packs.cuh",
        " && reinterpret_cast<uintptr_t>(at) % alignof(pack<T, N>) == 0",
        "",
        self_test("swiglu, odd"),
        "misaligned address",
        "layers.cu",
    ),
    "one row too many": Fault(
        "elementwise.cu",
        "float value) {\n    pack_place at = shape.place(",
        "float value) {\n    shape.rows++;\n    pack_place at = shape.place(",
        self_test("fill, odd"),
        DIFFERS,
    ),
    "an overrun of the workspace": Fault(
        "sums.cu",
        "static_cast<double *>(lm_cuda_of(device)->scratch)",
        "static_cast<double *>(lm_cuda_of(device)->scratch) + LM_CUDA_SCRATCH_BYTES / 8 - 1",
        self_test("sums, tall"),
        "outside every live allocation",
    ),
    "a host pointer": Fault(
        "adam.cu",
        "static_cast<const device_job *>(scratch)",
        "&table[0]",
        self_test("adam, odd"),
        "argument 1 is a host pointer",
    ),
    "a download does not wait": Fault(
        "memory.c", "wait_for_device(device);\n        memcpy(", "memcpy(", TRANSFERS, DIFFERS
    ),
    "nothing waits for a collective, which runs late": Fault(
        "collectives.c",
        'lm_cuda_check(device, cudaStreamWaitEvent(cuda->stream, end, 0), "ordering streams");',
        "",
        self_test("sums for all", ranks=2),
        STREAM_RACE,
    ),
    "a ticket waits for the one before": Fault(
        "collectives.c",
        "lm_max(ticket, cuda->last_ticket",
        "lm_max(ticket - 1, cuda->last_ticket",
        self_test("many tickets", ranks=2),
        STREAM_RACE,
    ),
    "a ticket's event is recorded before its group": Fault(
        "collectives.c",
        "start_group(device, transfers, count, what);",
        "{ cudaEventRecord(group->exchanged[ticket % TICKET_EVENTS], group->stream); "
        "start_group(device, transfers, count, what); return ticket; }",
        self_test("many tickets", ranks=2),
        STREAM_RACE,
    ),
    "the ranks name different roots": Fault(
        "collectives.c",
        "{kind, 0, {",
        "{kind, device->ranks->rank, {",
        self_test("sums for all", ranks=2),
        "mismatched collectives",
    ),
    "an alignment is overstated": Fault(
        "products.c",
        "(int64_t)(bits & -bits)",
        "USEFUL_ALIGNMENT",
        self_test("matmul, odd"),
        "is not aligned to the 256 bytes",
    ),
    "only the first row's alignment is told": Fault(
        "products.c",
        " | (t.stride * lm_dtype_bytes(t.dtype)) % WIDEST_ACCESS",
        "",
        self_test("matmul, rank of 3"),
        "is less aligned than the heuristic was told",
    ),
    "a formula does not wait for its loads": Fault(
        "formula.cu", "wait_for_copies<0>();", "", self_test("compute, odd"), "copy_async that it never waited for"
    ),
    "a repeated column is not repeated": Fault(
        "formula.cu", "t.cols == 1 && at.left > 0", "false", self_test("compute, repeated"), DIFFERS
    ),
    "a summary loses its last part": Fault(
        "summaries.cu", "index < s.count ? s.parts : 0", "index < s.count ? s.parts - 1 : 0", self_test("summ"), DIFFERS
    ),
    "a small negative moment loses its sign": Fault(
        "adam.cu", "max((int)rank, 1)", "(int)rank", self_test("adam_8bit, odd"), DIFFERS
    ),
    "no barrier between blocks of codes": Fault(
        "adam.cu", "__syncthreads(); /* the books", "/*", self_test("adam_8bit, large"), SHARED_RACE
    ),
    "the solver's workspace is taken on trust": Fault(
        "solver.c",
        "if (length <= room.length) return",
        "return",
        self_test("factoring, singular vectors, odd"),
        "the workspace is not inside one live allocation",
    ),
    "a leaked stream": Fault(
        "module.c", "if (cuda->stream) cudaStreamDestroy(cuda->stream);", "", self_test("allocate"), "leaked: 1 streams"
    ),
}


def changed_text(fault):
    text = (ROOT / SOURCES / fault.file).read_text()
    assert text.count(fault.right) == 1, f"{fault.file} has changed: plant this fault anew"
    return text.replace(fault.right, fault.wrong)


def build_with(fault, folder):
    """The module, with one object compiled from `folder`, whose files come before the checkout's."""
    source = SOURCES / (fault.built_into or fault.file)
    (folder / SOURCES).mkdir(parents=True)
    (folder / source).write_text((ROOT / source).read_text())
    (folder / SOURCES / fault.file).write_text(changed_text(fault))

    entries = json.loads((BUILD / "compile_commands.json").read_text())
    (entry,) = (e for e in entries if e["file"].endswith(str(source)) and "emulated-cuda.dir" in e["command"])
    compiler, *options = shlex.split(entry["command"])
    *options, _, original, _, _ = options  # -o OBJECT -c SOURCE
    changed, module = folder / "changed.o", folder / "changed.so"
    subprocess.run([compiler, f"-I{folder}", *options, "-w", "-Og", "-o", changed, "-c", folder / source], check=True)

    link = (emulated.FOLDER / "link-command.txt").read_text().split(";")
    (place,) = (i for i, word in enumerate(link) if word.endswith(".o") and Path(word).name == Path(original).name)
    subprocess.run([*link[:place], changed, *link[place + 1 :], "-o", module], check=True)
    return module


@functools.cache
def passes_unchanged(check):
    return check.run(emulated.MODULE).returncode == 0


@pytest.mark.parametrize("name", [*SAMPLE, *(MORE if FULL else [])])
def test_a_planted_fault_is_found(name, tmp_path):
    emulated.prefix()  # a skip must be raised in this thread
    fault = (SAMPLE | MORE)[name]
    with ThreadPoolExecutor() as pool:
        control = pool.submit(passes_unchanged, fault.check)
        result = fault.check.run(build_with(fault, tmp_path))
    assert control.result()
    assert result.returncode != 0 and fault.saying in result.stdout + result.stderr, result.stdout + result.stderr


def test_the_faults_outside_the_sample_still_apply():
    for fault in MORE.values():
        changed_text(fault)
