"""Two or three ranks."""

from support.cuda_target import EMULATED, on_targets
from support.device_runs import CASES, check_agreement, check_resume, options_for
from support.methods import options_of, two_rows
from support.programs import run


@on_targets("only", ["collectives" if EMULATED else "every check"], sample=["collectives"])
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


@on_targets("name", ["golore", "relora", "muon"], ["golore"], both_orders=False)
def test_ranks_that_divide_costly_work_keep_equal_weights(target, name, small, tmp_path):
    """Only rank 0's weights are saved, so a resume would show if another's had drifted. Three ranks split a layer's
    seven matrices unevenly."""
    changes = two_rows(name) | {"model": {"num_hidden_layers": 3}, "dtype": "float32", "num_training_steps": 7}
    check_resume(small, tmp_path, options_of(name, tmp_path, **changes, **target.launch(3, sums="varied")), stop=5)
