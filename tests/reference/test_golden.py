"""lm-train replays the runs that were recorded from the reference trainers.

They come from the methods' authors' programs, and each has its own tolerance for the loss.
"""

import pytest
from support.golden import GOLDEN_CASES, NEXT_CASES, check_replay
from support.sampling import sample


@pytest.mark.parametrize("name", GOLDEN_CASES + NEXT_CASES)
def test_case_replays(name, shared, tmp_path):
    check_replay(name, shared, tmp_path / "run", "cpu")


@pytest.mark.parametrize("name", sample(NEXT_CASES, 4, first=2))
def test_a_case_begun_under_full_sharding_is_finished_on_one_rank(name, shared, tmp_path):
    check_replay(name, shared, tmp_path / "run", "cpu", sharded_start={"ranks": 3})
