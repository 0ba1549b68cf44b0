"""lm-train replays the runs that were recorded from the reference trainers."""

import pytest
from support.golden import GOLDEN_CASES, NEXT_CASES, check_replay


@pytest.mark.parametrize("name", GOLDEN_CASES + NEXT_CASES)
def test_case_replays(name, shared, tmp_path):
    check_replay(name, shared, tmp_path / "run", "cpu")
