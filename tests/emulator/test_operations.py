"""The one list of operation cases, through the real lm-train and the real kernels."""

from itertools import product

import pytest
from support import emulated
from support.device_runs import DTYPES
from support.programs import FULL, run

SCHEDULES = {"forward": {"streams": "late"}, "reverse": {"streams": "early", "multiprocessors": 3}}
# The two 16-bit types have the same kernels.
SAMPLE = [("bfloat16", "forward"), ("float16", "reverse"), ("float32", "forward")]


@pytest.mark.parametrize(("dtype", "order"), list(product(DTYPES, SCHEDULES)) if FULL else SAMPLE)
def test_every_case_passes(dtype, order):
    prefix = emulated.prefix(order=order, **SCHEDULES[order])
    summary = run("lm-train", "--self_test", "--device", "cuda", "--dtype", dtype, prefix=prefix).stdout
    passed, _, total = summary.split()[:3]
    assert passed == total and int(total) > 40 and "not a GPU" in summary


def test_indices_have_64_bits():
    cases = ["fill, odd", "sums, tall", "matmul, aligned widths and ragged rows", "embed, wide, with many tokens"]
    cases += ["rmsnorm, odd", "rmsnorm, width of 2048", "rope, head of 52", "swiglu, aligned", "adam, odd"]
    cases += ["cross_entropy, logits beyond exp's range", "attention, head of 48", "attention, head of 262"]
    cases += ["compute, odd", "compute, repeated operands", "summarize, odd", "adam_8bit, odd"]
    cases += ["gather and scatter_add, odd", "compute, stochastic rounding, odd", "dropout, odd"]
    cases += ["linalg, singular vectors, odd", "linalg, qr, odd", "linalg, batched qr, small"]
    cases += ["qk_norm, per head, head of 52", "qk_norm, full width, head of 128", "gather and scatter_add, bit mask"]
    result = run("far_rows", "--device", "cuda", *cases, prefix=emulated.prefix(memory=1 << 40))
    assert result.stdout.splitlines() == cases
