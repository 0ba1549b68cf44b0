"""SOAP's bases do not depend on rounding, even where a Gram matrix has a null space.

Every matrix of the small model but q and o is oblong, and most tokens of its vocabulary never occur."""

import numpy as np
import pytest
from support import emulated
from support.comparisons import check_follows
from support.method_checks import check_degenerate_gradients, check_orthonormal_bases
from support.methods import LAST_EVENT, UPDATES, options_of
from support.results import checkpoint_state, update_metrics, weight_errors

# With 12 tokens in a step, even the square matrices' gradients lack full rank.
BATCHES = {"full_rank": {}, "few_tokens": {"layout": "stream", "max_length": 4, "total_batch_size": 3}}


@pytest.fixture(scope="module", params=BATCHES)
def alone(request, small, tmp_path_factory):
    """Gives the save_dir and the options of a run on one rank of the CPU."""
    folder = tmp_path_factory.mktemp("soap")
    options = options_of("soap", folder, dtype="float32", **BATCHES[request.param])
    small.train(folder / "run", **options, save_every=1)
    return folder / "run", options


def test_three_ranks_follow_one(alone, small, tmp_path):
    expected, options = alone
    small.train(tmp_path, **options, ranks=3)
    check_follows(tmp_path, expected, "float32")


def test_a_run_begun_under_full_sharding_is_finished_on_one_rank(alone, small, tmp_path):
    expected, options = alone
    small.train(tmp_path, **options, ranks=2, sharding="full", stop_after=LAST_EVENT - 1, status=75)
    small.train(tmp_path, **options)
    check_follows(tmp_path, expected, "float32")


@pytest.mark.parametrize("alone", ["few_tokens"], indirect=True)
def test_a_gpu_follows_the_cpu(alone, small, tmp_path):
    expected, options = alone
    small.train(tmp_path, **options, device="cuda", prefix=emulated.prefix())
    check_follows(tmp_path, expected, "float32")


@pytest.mark.parametrize("alone", ["full_rank"], indirect=True)
def test_other_draws_would_not_follow(alone, small, tmp_path):
    """Both runs have the same first weights and the same batches, so the seed chooses only the completion."""
    first, options = alone
    for seed in (1, 2):
        small.train(
            tmp_path / str(seed), **options, init_from=first / "model_1", shuffle="false", seed=seed, save_every=1
        )
    assert weight_errors(tmp_path / "1", tmp_path / "2", UPDATES)["model.layers.0.mlp.up_proj.weight"] > 0.1


def test_refreshes_follow_the_first_step_and_each_period(alone):
    save_dir, _ = alone
    assert [line["update_step"] for line in update_metrics(save_dir) if line.get("refresh_seconds")] == [1, LAST_EVENT]
    for step in (1, LAST_EVENT):
        check_orthonormal_bases(save_dir, step)


def test_a_zero_gradient_gives_the_identity_as_in_the_authors_program(small, tmp_path):
    check_degenerate_gradients(small, tmp_path, "soap", "zero")
    state = checkpoint_state(tmp_path / "run", LAST_EVENT)["model.layers.0.mlp.up_proj.weight"]
    assert np.array_equal(state["left_basis"], np.eye(75)) and np.array_equal(state["right_basis"], np.eye(40))


def test_bf16_state_leaves_the_bases_and_the_gram_matrices_in_fp32(small, tmp_path):
    narrow = {"dtype": "bfloat16", "state_dtype": "bfloat16", "master_weights": "false"}
    log = small.train(tmp_path / "run", **options_of("soap", tmp_path, **narrow), ranks=2).stderr
    assert "the plan lacks it" not in log
    check_orthonormal_bases(tmp_path / "run", UPDATES)
    state = checkpoint_state(tmp_path / "run", UPDATES)["lm_head.weight"]
    in_bf16 = {key for key, array in state.items() if key != "step" and not (array.view(np.uint32) & 0xFFFF).any()}
    assert in_bf16 == {"exp_avg", "exp_avg_sq"} and len(state) == 7
