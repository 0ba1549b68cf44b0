from collections import defaultdict

import pytest
from support.methods import METHODS
from support.programs import FULL, is_sanitized


def names_a_method(item):
    values = getattr(item, "callspec", None) and item.callspec.params.values()
    return any(isinstance(value, str) and value in METHODS for value in values or ())


def pytest_collection_modifyitems(config, items):
    """A sanitized build repeats these tests to find errors of memory. Of a test's cases for different methods it takes
    every third, but it takes all that are marked quick, which carry every method through its events and a resume."""
    if FULL or not is_sanitized():
        return
    matrices = defaultdict(list)
    for item in items:
        if names_a_method(item) and not item.get_closest_marker("quick"):
            matrices[item.function].append(item)
    left_out = []
    for turn, cases in enumerate(matrices.values()):
        left_out += [case for case in cases if case not in cases[turn % min(3, len(cases)) :: 3]]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def finished(small, tmp_path_factory):
    """The save_dir of a run with checkpoints 6 and 12. Tests that alter it take a copy."""
    save_dir = tmp_path_factory.mktemp("finished") / "run"
    small.train(save_dir, save_every=6)
    return save_dir
