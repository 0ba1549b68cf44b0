"""On the device too, every method follows its single-rank run in each sharding mode."""

from itertools import product

from support.comparisons import check_follows_with_state, check_losses
from support.cuda_target import EMULATED, Target, on_targets
from support.families import SHARDED_FAMILIES, family_model
from support.methods import (
    ALWAYS_PER_LAYER,
    DROPOUT,
    GRADIENT_TYPES,
    METHODS,
    ONE_PASS,
    SHARDINGS,
    deep_model,
    two_rows,
)
from support.sampling import pairwise

CASES = [case for case in pairwise(METHODS, SHARDINGS, [1, 2, 3]) if case[1:] != ("none", 1)]
SAMPLE = [("galore_adamw8bit", "full", 3), ("restart_sltrain", "optimizer", 2), ("fira_adamw", "none", 2)]
SAMPLE += [("cola", "full", 2)]


def check(runs, target, name, ranks, options, **changes):
    """Every order of the emulator's has the same reference."""
    alone = Target("forward" if EMULATED else None)
    found = runs.train(name, **options | changes, **target.launch(ranks))
    check_follows_with_state(found, runs.reference(name, **options, **alone.launch()), options["dtype"])


@on_targets("name, sharding, ranks", CASES, SAMPLE, both_orders=False)
def test_a_method_follows_one_rank(target, name, sharding, ranks, runs):
    """The third of three ranks gets no row."""
    check(runs, target, name, ranks, two_rows(name) | {"dtype": "float32"}, sharding=sharding)


@on_targets("name, batch_size", [(name, 1) for name in METHODS], [("galore_adamw", 1)], both_orders=False)
def test_a_method_follows_one_rank_in_two_groups_of_two(target, name, batch_size, runs):
    """The first rank accumulates two micro-batches, unless the method updates per layer."""
    options = two_rows(name) | {"dtype": "float32", "total_batch_size": 5}
    own = {"batch_size": None if name in ALWAYS_PER_LAYER else batch_size, "shard_group_size": 2}
    check(runs, target, name, 4, options, **own, sharding="hybrid")


@on_targets("family, sharding, ranks", SHARDED_FAMILIES, [("qwen3", "full", 2)], both_orders=False)
def test_a_family_follows_one_rank(target, family, sharding, ranks, runs):
    options = two_rows("adamw") | {"model": family_model(family, num_hidden_layers=2), "dtype": "float32"}
    check(runs, target, "adamw", ranks, options, sharding=sharding)


WAYS = {"accumulating": {"batch_size": 1}, "per_layer": ONE_PASS | {"per_layer": "true"}}
DEEP = [("adamw", "bfloat16", *rest) for rest in product(WAYS, SHARDINGS)]
DEEP += [("golore", "float32", "accumulating", "optimizer"), ("golore", "float32", "per_layer", "full")]
DEEP += [("adam", "float16", "accumulating", "full")]
# The emulator takes these in turn with late and early streams.
DEEP_SAMPLE = [("adamw", "bfloat16", way, "full") for way in WAYS]


@on_targets("name, dtype, way, sharding", DEEP, DEEP_SAMPLE)
def test_transfers_overlap_safely_in_a_deep_model(target, name, dtype, way, sharding, runs):
    options = two_rows(name) | DROPOUT | runs.evaluating() | {"model": deep_model(name), "total_batch_size": 3}
    options |= {"dtype": dtype, "loss_scale": 1024 if dtype == "float16" else None, "grad_clipping": 0}
    check(runs, target, name, 2, options, **WAYS[way], sharding=sharding)


NARROW_GRADIENTS = list(product(["adamw", "muon", "galore_adamw8bit"], GRADIENT_TYPES, SHARDINGS))


@on_targets("name, types, sharding", NARROW_GRADIENTS, [("adamw", "both", "none")], both_orders=False)
def test_bf16_gradients_follow_one_rank_in_fp32(target, name, types, sharding, runs):
    options = two_rows(name) | {"model": deep_model(name), "total_batch_size": 3, "dtype": "float32"}
    found = runs.train(name, **options, **GRADIENT_TYPES[types], batch_size=1, sharding=sharding, **target.launch(2))
    check_losses(found, runs.train(name, **options), "bfloat16")
