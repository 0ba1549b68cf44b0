import ctypes

import pytest
from support.samples import c4_sample

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def pytest_configure():
    """glibc maps each of PyTorch's large tensors anew, and the page faults would take a quarter of the time."""
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


@pytest.fixture(scope="session")
def c4_file(shared):
    return shared / "data/c4/c4-train.00000-of-00001.json.gz"


@pytest.fixture(scope="session")
def t5_c4(shared, c4_file, tmp_path_factory):
    """The first documents of C4 in T5's ids."""
    return c4_sample(c4_file, 200, shared / "tokenizers/t5", tmp_path_factory.mktemp("t5_c4"))
