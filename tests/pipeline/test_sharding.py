"""Every method follows its single-rank run, however the ranks divide the model.

Losses, weights and state are compared, with accumulation and evaluation. In fp32 the tolerance for the loss is the
tightest of the recorded runs'. Without --full, the sample is one in which any two of method, mode and rank count meet.
"""

from itertools import cycle, product
from operator import itemgetter

import pytest
from support.bad_gradient import check_bad_gradient
from support.comparisons import check_follows_with_state, check_losses, check_same_values
from support.methods import (
    ALWAYS_PER_LAYER,
    DROPOUT,
    GRADIENT_TYPES,
    HYBRID,
    LAYER_FORMS,
    METHODS,
    ONE_PASS,
    SHARDINGS,
    add_unlisted_methods,
    deep_model,
    options_of,
)
from support.results import resolved_options, update_metrics
from support.sampling import in_turn, pairwise, quick_if, sample

DIVIDING = SHARDINGS[1:]
UNLISTED = add_unlisted_methods()


def setting(name, runs, **changes):
    return {"model": deep_model(name), **DROPOUT, **runs.evaluating(), **changes}


def divided_runs():
    """Every method is sharded on the fewest ranks that its cases have. Of the other cases, a sample runs."""
    cases = pairwise(METHODS, SHARDINGS, [1, 2, 3])
    sharded = [case for case in cases if case[1] in DIVIDING and case[2] > 1]
    chosen = [min((case for case in sharded if case[0] == name), key=itemgetter(2)) for name in METHODS]
    chosen += [case for case in cases if case[0] in UNLISTED and case not in chosen]
    others = sample([case for case in cases if case not in chosen], 5)
    return [quick_if(case in chosen, *case) for case in chosen + others]


@pytest.mark.parametrize(("name", "sharding", "ranks"), divided_runs())
def test_a_method_follows_one_rank(name, sharding, ranks, runs):
    accumulation = {} if name in ALWAYS_PER_LAYER else {"batch_size": 2}
    found = runs.train(name, **setting(name, runs, **accumulation), sharding=sharding, ranks=ranks)
    check_follows_with_state(found, runs.reference(name, **setting(name, runs)), "float32")
    assert all(("bytes_sent" in line) == (ranks > 1) for line in update_metrics(found))


@pytest.mark.parametrize("name", sample(METHODS, 8, first=1))
def test_a_method_follows_one_rank_in_two_groups_of_two(name, runs):
    accumulation = {} if name in ALWAYS_PER_LAYER else {"batch_size": 1}
    found = runs.train(name, **setting(name, runs, **accumulation), **HYBRID)
    check_follows_with_state(found, runs.reference(name, **setting(name, runs)), "float32")


@pytest.mark.parametrize(("name", "sharding"), sample(zip(METHODS, cycle(SHARDINGS[::-1])), 11, first=4))
def test_ranks_with_no_rows_change_no_value(name, sharding, runs):
    """They add zeros. Clipping is off, as the norm's sum has another order."""
    options = {"model": deep_model(name), "total_batch_size": 1, "layout": "stream", "grad_clipping": 0, **DROPOUT}
    check_same_values(runs.train(name, **options, sharding=sharding, ranks=3), runs.train(name, **options))


NARROW_GRADIENTS = sample(pairwise(METHODS, SHARDINGS[:3], list(GRADIENT_TYPES)), 19, first=3)


@pytest.mark.parametrize(("name", "sharding", "types"), NARROW_GRADIENTS)
def test_bf16_gradients_follow_one_rank_in_fp32(name, sharding, types, runs):
    accumulation = {} if name in ALWAYS_PER_LAYER else {"batch_size": 2}
    options = setting(name, runs, **accumulation, **GRADIENT_TYPES[types])
    found = runs.train(name, **options, sharding=sharding, ranks=2)
    check_losses(found, runs.reference(name, **setting(name, runs)), "bfloat16")


@pytest.mark.parametrize(("name", "types"), sample(zip(METHODS, cycle(GRADIENT_TYPES)), len(METHODS), first=17))
def test_bf16_gradients_follow_one_rank_in_two_groups_of_two(name, types, runs):
    accumulation = {} if name in ALWAYS_PER_LAYER else {"batch_size": 1}
    found = runs.train(name, **setting(name, runs, **accumulation, **GRADIENT_TYPES[types]), **HYBRID)
    check_losses(found, runs.reference(name, **setting(name, runs)), "bfloat16")


@pytest.mark.parametrize(("sharding", "types"), sample(product(SHARDINGS, GRADIENT_TYPES), 6, first=1))
def test_bf16_gradients_are_projected_early(sharding, types, runs):
    options = {"model": {"num_hidden_layers": 4}, "grad_clipping": 0, "project_early": "true", "batch_size": 2}
    found = runs.train("galore_adamw", **options, **GRADIENT_TYPES[types], sharding=sharding, ranks=2)
    check_losses(found, runs.train("galore_adamw", **options), "bfloat16")


IN_16_BITS = list(product(LAYER_FORMS, ["bfloat16", "float16"], DIVIDING))


@pytest.mark.parametrize(("name", "dtype", "sharding"), sample(IN_16_BITS, 9, first=1))
def test_16_bit_types_follow_one_rank_s_losses_and_the_mode_changes_no_value(name, dtype, sharding, runs):
    """A sum of two terms has no order. Against one rank, Adam's first steps after a reset magnify the roundings."""
    options = setting(name, runs, **ONE_PASS, dtype=dtype, loss_scale=1024 if dtype == "float16" else None)
    found = runs.train(name, **options, sharding=sharding, ranks=2)
    check_losses(found, runs.train(name, **options), dtype)
    check_same_values(found, runs.train(name, **options, ranks=2))


@pytest.mark.parametrize(("name", "sharding"), in_turn(sample(["galore", "adamw"], 2), *DIVIDING[::-1]))
def test_every_rank_skips_an_update_that_overflows(name, sharding, runs):
    options = setting(name, runs, dtype="float16", loss_scale=2**22, num_training_steps=12)
    expected = runs.train(name, **options)
    assert 2 <= update_metrics(expected)[-1]["skipped_updates"] < 10
    check_losses(runs.train(name, **options, sharding=sharding, ranks=2), expected, "float16")


@pytest.mark.parametrize(("name", "sharding"), in_turn(["galore", "sltrain"], *DIVIDING))
def test_a_gradient_that_is_not_finite_is_named_by_its_owner(name, sharding, small, tmp_path):
    check_bad_gradient(small, tmp_path, options_of(name, tmp_path, sharding=sharding, ranks=2))


@pytest.mark.parametrize(("word", "sharding"), [("ddp", "none"), ("fsdp", "full"), ("FSDP", "full")])
def test_distributed_type_names_a_mode(word, sharding, small):
    assert resolved_options(*small.arguments("run", {}), "--distributed_type", word)["sharding"] == sharding


@pytest.mark.parametrize(
    ("flag", "choices"), [("distributed_type", "ddp|fsdp|none|"), ("schedule", "cosine|linear|cosine_restarts|")]
)
def test_another_trainers_flag_is_refused_with_its_own_values_first(flag, choices, small, tmp_path):
    small.refuse(tmp_path, [f"--{flag}: 'zero' is not available; choose from {choices}"], **{flag: "zero"})
