"""Two ranks."""

from support.cuda_target import EMULATED, on_targets
from support.device_runs import CASES, check_agreement, check_resume, options_for
from support.programs import run


@on_targets("only", ["exchange" if EMULATED else "every check"], sample=["exchange"])
def test_the_self_test_passes(target, only):
    choice = ["--self_test_only", only] if EMULATED else []
    result = run("lm-train", "--self_test", "--device", "cuda", *choice, ranks=2, prefix=target.prefix(2))
    assert "passed on 2 x cuda" in result.stdout


@on_targets("shape, dtype", CASES, sample=[("tiled", "bfloat16")], both_orders=False)
def test_two_ranks_agree_with_one(target, shape, dtype, small, tmp_path):
    options = options_for(shape, dtype, tmp_path) | {"prefix": target.prefix(2)}
    check_agreement(small, tmp_path, options | {"ranks": 2}, options)


@on_targets("shape, dtype", [case for case in CASES if case[1] != "float32"], [("odd", "bfloat16")], both_orders=False)
def test_stop_and_resume_gives_the_same_bits(target, shape, dtype, small, tmp_path):
    check_resume(small, tmp_path, options_for(shape, dtype, tmp_path) | {"prefix": target.prefix(2), "ranks": 2})
