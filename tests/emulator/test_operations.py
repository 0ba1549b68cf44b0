"""The one list of operation cases, through the real lm-train and the real kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import emulated
from support.programs import FULL, run

SCHEDULES = [{"order": "forward", "streams": "late"}, {"order": "reverse", "streams": "early", "multiprocessors": 3}]


def self_test(dtype, knobs):
    return run("lm-train", "--self_test", "--device", "cuda", "--dtype", dtype, prefix=emulated.prefix(**knobs)).stdout


@pytest.mark.parametrize(
    "dtypes", [("bfloat16", "bfloat16"), ("float32", "float16"), ("float16", "float32")][: 2 + FULL]
)
def test_every_case_passes_in_both_thread_orders(dtypes):
    emulated.prefix()  # a skip must be raised in this thread
    with ThreadPoolExecutor() as pool:
        for summary in pool.map(self_test, dtypes, SCHEDULES):
            passed, _, total = summary.split()[:3]
            assert passed == total and int(total) > 40 and "not a GPU" in summary


def test_indices_have_64_bits():
    cases = ["fill, odd", "sums, tall", "matmul, aligned widths and ragged rows", "embed, wide, with many tokens"]
    cases += ["rmsnorm, odd", "rmsnorm, width of 2048", "rope, head of 52", "swiglu, aligned", "adam, odd"]
    cases += ["cross_entropy, logits beyond exp's range", "attention, head of 48", "attention, head of 262"]
    cases += ["compute, odd", "compute, repeated operands", "summarize, odd", "adam_8bit, odd"]
    cases += ["gather and scatter_add, odd"]
    cases += ["factoring, singular vectors, odd", "factoring, qr, odd"]
    result = run("far_rows", "--device", "cuda", *cases, prefix=emulated.prefix(memory=1 << 40))
    assert result.stdout.splitlines() == cases
