"""The device replays the recorded runs in fp32, within the tolerance that the CPU has."""

from support.cuda_target import on_targets
from support.golden import GOLDEN_CASES, NEXT_CASES, check_replay


@on_targets("name", GOLDEN_CASES + NEXT_CASES, sample=["galore_adamw", "qwen3"], both_orders=False)
def test_case_replays(target, name, shared, tmp_path):
    check_replay(name, shared, tmp_path / "run", "cuda", prefix=target.prefix())


@on_targets("name", NEXT_CASES, sample=["param_groups"], both_orders=False)
def test_a_case_begun_under_full_sharding_is_finished_on_one_rank(target, name, shared, tmp_path):
    start = {"ranks": 2, "prefix": target.prefix(2)}
    check_replay(name, shared, tmp_path / "run", "cuda", sharded_start=start, prefix=target.prefix())
