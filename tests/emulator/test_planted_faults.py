"""A check that the real back end passes must fail once a fault of faults/ is planted in it.

These are the faults that only the self-test's own cases can bring out. test_checks.py has those that the emulator finds
in any program, and test_startup_check.py has those that stop a run.
"""

import functools
import subprocess
from typing import NamedTuple

import pytest
from support.planted_faults import planted
from support.programs import ENVIRONMENT, command, refused

DIFFERS, STREAM_RACE = "FAILED on rank", "race between streams"


class Check(NamedTuple):
    arguments: tuple
    ranks: int = 1
    streams: str = "late"

    def run(self, fault):
        prefix = planted(fault, streams=self.streams, memory=1 << 40)
        line = command(*self.arguments, "--device", "cuda", ranks=self.ranks, prefix=prefix)
        return subprocess.run(line, capture_output=True, text=True, timeout=600, env=ENVIRONMENT)


def self_test(only, **options):
    return Check(("lm-train", "--self_test", "--self_test_only", only, "--dtype", "bfloat16"), **options)


COPIES, ALL_REDUCES = self_test("upload and download"), self_test("all-reduce", ranks=2)

# The fault, the check, and what the check then says.
FAULTS = [
    ("swiglu_lacks_a_barrier", self_test("swiglu, saturated"), "race in shared memory"),
    ("swiglu_has_a_32_bit_index", Check(("far_rows", "swiglu, aligned")), "times the tolerance"),
    ("fill_writes_a_row_too_many", self_test("fill, odd"), "memory around a tensor was changed"),
    ("matmul_takes_the_width_for_the_stride", self_test("matmul, odd"), DIFFERS),
    ("no_compute", self_test("compute, repeated operands, narrow"), DIFFERS),
    ("qk_norm_gives_keys_the_query_weight", self_test("qk_norm, per head, one row"), DIFFERS),
    ("summarize_loses_a_row", self_test("summarize, odd"), DIFFERS),
    ("adam_8bit_loses_a_sign", self_test("adam_8bit, odd"), DIFFERS),
    ("adam_8bit_codes_take_other_draws", self_test("adam_8bit, odd"), DIFFERS),
    ("staged_bytes_are_reused_in_flight", COPIES, DIFFERS),
    ("downloads_do_not_wait", COPIES, DIFFERS),
    ("collectives_do_not_wait", ALL_REDUCES, STREAM_RACE),
    ("nothing_waits_for_collectives", ALL_REDUCES, STREAM_RACE),
    ("nothing_waits_for_collectives", self_test("all-reduce", streams="early"), STREAM_RACE),
    ("handles_end_before_their_collectives", self_test("many in flight", ranks=2), STREAM_RACE),
    ("ranks_name_different_roots", self_test("by owner", ranks=2), "mismatched collectives"),
    ("replicas_do_not_sum", self_test("in groups", ranks=2), "within and across groups"),
    ("streams_leak", self_test("allocate"), "leaked: 2 streams"),
]


@functools.cache
def result_without_fault(check):
    return check.run(None)


@pytest.mark.parametrize(("fault", "check", "saying"), FAULTS, ids=[row[0] for row in FAULTS])
def test_a_planted_fault_is_found(fault, check, saying):
    control, result = result_without_fault(check), check.run(fault)
    assert control.returncode == 0, control.stdout + control.stderr
    assert result.returncode != 0 and saying in result.stdout + result.stderr, result.stdout + result.stderr


def test_a_misspelt_fault_is_refused():
    refused("lm-train", "--self_test", "--device", "cuda", saying=["names no fault"], prefix=planted("no_such_fault"))
