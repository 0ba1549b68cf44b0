"""Hybrid sharding: its groups, replicas and checkpoints, and the plan's bytes within and between nodes."""

import json
from itertools import product

import pytest
from support.comparisons import check_follows_with_state, check_losses, check_same_bits
from support.methods import GRADIENT_TYPES, HYBRID, ONE_PASS, UPDATES, deep_model, options_of
from support.programs import ROOT, refused, run
from support.results import resolved_options, update_metrics
from support.sampling import sample
from support.small_run import folder_bytes

# MPICH then treats the ranks as lying on two nodes, one after the other or alternately.
IN_BLOCKS = {"MPIR_CVAR_NUM_CLIQUES": "2", "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}
ALTERNATING = {"MPIR_CVAR_NUM_CLIQUES": "2"}


def plan(*arguments):
    return json.loads(run("lm-train", "--plan", "--json", *arguments).stdout)


def plan_of(size, *arguments):
    return plan(f"--model_config={ROOT}/configs/llama_{size}.json", "--device_memory=80G", *arguments)


def test_the_groups_are_the_nodes(small, runs, tmp_path):
    result = small.train(tmp_path / "run", 4, env=IN_BLOCKS, **options_of("adamw", tmp_path, sharding="hybrid"))
    assert "has 2 groups of 2 ranks" in result.stderr
    check_same_bits(tmp_path / "run", runs.train("adamw", **HYBRID))


@pytest.mark.parametrize(("size", "sharding"), sample([(1, "none"), (2, "full")], 2))
def test_groups_of_one_rank_or_of_all_are_another_mode(size, sharding, runs):
    found = runs.train("muon", ranks=2, sharding="hybrid", shard_group_size=size)
    check_same_bits(found, runs.train("muon", ranks=2, sharding=sharding))


@pytest.mark.parametrize(
    ("ranks", "env", "size", "saying"),
    [
        (3, None, 2, "groups of 2 do not divide 3 ranks"),
        (3, IN_BLOCKS, None, "the nodes are unequal, with 1 to 2 ranks"),
        (4, ALTERNATING, None, "a node's ranks are not consecutive"),
    ],
)
def test_ranks_that_cannot_be_grouped_are_refused(ranks, env, size, saying, small, tmp_path):
    small.refuse(tmp_path / "run", [saying], ranks, env, sharding="hybrid", shard_group_size=size)
    assert not (tmp_path / "run").exists()


REPLICATED = [("galore_adamw", 6), ("soap", 4), ("relora", 4), ("spam_adamw", 4), ("restart_sltrain", 6), ("muon", 4)]
IN_BF16 = GRADIENT_TYPES["both"]


@pytest.mark.parametrize(("types", "case"), sample(product([IN_BF16, {}], REPLICATED), 12), ids=str)
def test_the_replicas_stay_identical(types, case, small, runs, tmp_path):
    """A checkpoint has one replica's copy of each array, so a resume makes them all equal. Were they not so before,
    the run would part from the unbroken one. A sum of three replicas has an order."""
    name, ranks = case
    changes = HYBRID | types | {"ranks": ranks, "batch_size": 1}
    options = options_of(name, tmp_path, **changes)
    small.train(tmp_path / "run", **options, stop_after=5, status=75)
    small.train(tmp_path / "run", **options)
    check_same_bits(tmp_path / "run", runs.train(name, **changes))


def test_checkpoints_move_to_and_from_it_with_each_array_once(small, runs, tmp_path):
    options, save_dir = options_of("galore_adamw", tmp_path), tmp_path / "run"
    small.train(save_dir, **options, ranks=3, sharding="optimizer", stop_after=2, status=75)
    # In fp16 this scale overflows, so the step is skipped and changes nothing.
    idle = {"dtype": "float16", "loss_scale": 2**40, "stop_after": 3, "status": 75}
    small.train(tmp_path / "copy", **options | HYBRID | idle, continue_from=save_dir / "model_2")
    before, after = folder_bytes(save_dir / "model_2"), folder_bytes(tmp_path / "copy" / "model_3")
    assert before.keys() == after.keys() and all(before[name] == after[name] for name in before if ".h5" in name)

    small.train(save_dir, **options | HYBRID, stop_after=5, status=75)
    small.train(save_dir, **options)
    check_losses(save_dir, runs.train("galore_adamw"), "float32")
    assert len(update_metrics(save_dir)) == UPDATES


EARLY = {"project_early": "true", "grad_clipping": 0}
WAYS = [
    ("galore_adamw", EARLY, {"batch_size": 1}),
    ("golore_adamw", EARLY | ONE_PASS, {"per_layer": "true"}),
    ("lora", {}, {"batch_size": 1}),
    ("muon", ONE_PASS, {"per_layer": "true"}),
]


@pytest.mark.parametrize(("name", "shared", "own"), sample(WAYS, 3), ids=str)
def test_it_follows_one_rank_and_sends_what_was_planned(name, shared, own, small, runs, tmp_path):
    options = {"model": deep_model(name), "layout": "stream", "total_batch_size": 8} | shared
    found = runs.train(name, **options | own | HYBRID)
    check_follows_with_state(found, runs.reference(name, **options | {"project_early": None}), "float32")
    planned = plan(*small.arguments(None, options_of(name, tmp_path, **options | own | HYBRID)), "--device=cpu")
    sent = [line["bytes_sent"] for line in update_metrics(found)]
    assert (sent[2], sent[4]) == (planned["bytes_sent"], planned["bytes_sent_at_refresh"])


LLAMA_13B = ["13b", "--nodes=8", "--ranks_per_node=8", "--max_length=2048", "--total_batch_size=2048"]


def test_llama_13b_sends_under_a_tenth_between_nodes():
    """Under `full` the ring leaves each node once, with all that one rank sends. A rank of `hybrid` sends far
    less than a tenth of that across, and a whole node does so once the gradients are sent in bf16."""
    full, hybrid = (plan_of(*LLAMA_13B, "--batch_size=auto", f"--sharding={mode}") for mode in ("full", "hybrid"))
    assert full["fits"] and hybrid["fits"] and full["bytes_between_nodes"] == full["bytes_sent"]
    assert hybrid["bytes_between_nodes"] / 8 < full["bytes_sent"] / 10
    halved = plan_of(*LLAMA_13B, "--batch_size=auto", "--sharding=hybrid", "--reduce_dtype=bfloat16")
    assert halved["fits"] and halved["bytes_between_nodes"] < full["bytes_between_nodes"] / 10
    assert hybrid["bytes_between_nodes"] == pytest.approx(2 * 4 * hybrid["parameters"] * 7 / 8, rel=1e-3)


def test_accumulation_sends_more_within_a_node_alone():
    flags = ["--nodes=2", "--ranks=8", "--sharding=hybrid", "--total_batch_size=64"]
    once, twice = (plan_of("60m", *flags, f"--batch_size={size}") for size in (8, 4))
    assert twice["bytes_between_nodes"] == once["bytes_between_nodes"] > 0
    assert twice["bytes_within_node"] == 2 * once["bytes_within_node"]


@pytest.mark.parametrize("sharding", ["none", "optimizer", "full", "hybrid"])
def test_each_byte_is_sent_within_a_node_or_between_nodes(sharding):
    for nodes, size in [(1, 4), (4, 1), (3, 2)]:
        found = plan_of("60m", f"--nodes={nodes}", f"--ranks_per_node={size}", f"--sharding={sharding}")
        assert found["bytes_within_node"] + found["bytes_between_nodes"] == size * found["bytes_sent"]
        assert (found["bytes_between_nodes"] > 0, found["bytes_within_node"] > 0) == (nodes > 1, size > 1)


def test_the_recommended_mode_fits_and_follows_the_links():
    slow, fast = (plan_of(*LLAMA_13B, f"--inter_node_bandwidth={speed}") for speed in (5, 400))
    assert [mode["fits"] for mode in slow["modes"]] == [False, False, True, True]
    assert slow["recommended"] == "--sharding hybrid --batch_size auto"
    assert fast["recommended"] == "--sharding hybrid --shard_group_size 32 --batch_size auto"
    followed = plan_of(*LLAMA_13B, *slow["recommended"].split())
    assert followed["fits"] and followed["bytes_between_nodes"] == slow["modes"][2]["bytes_between_nodes"]
    assert plan_of("1b", "--nodes=8", "--ranks_per_node=8", "--batch_size=8")["recommended"] == "--sharding optimizer"


def test_a_run_that_does_not_fit_its_nodes_is_advised_the_recommended_mode():
    """`--sharding full` alone would fit too, and send ten times as much."""
    flags = ["7b", "--nodes=16", "--ranks_per_node=1", "--max_length=2048", "--total_batch_size=1024"]
    found = plan_of(*flags)
    assert not found["fits"]
    assert found["advice"]["flags"] == found["recommended"] == "--sharding optimizer --batch_size auto"
    assert plan_of(*flags, *found["advice"]["flags"].split())["fits"]


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        ("--plan --nodes 3 --ranks 8", "3 does not divide the 8 ranks"),
        ("--plan --nodes 2 --ranks_per_node 2 --ranks 8", "give 4, not 8"),
        ("--plan --nodes 2", "give --ranks_per_node or --ranks"),
        ("--plan --nodes 8192 --ranks_per_node 8", "too many"),
        ("--plan --ranks 8 --sharding hybrid", "does not say which ranks share a node"),
        ("--plan --ranks 8 --shard_group_size 3", "groups of 3 do not divide 8 ranks"),
        ("--nodes 2", "--nodes is for --plan"),
    ],
)
def test_a_cluster_that_makes_no_sense_is_refused(flags, saying, small, tmp_path):
    refused("lm-train", *small.arguments(tmp_path, {}), *flags.split(), saying=[saying])


def test_a_job_script_can_resolve_the_command_without_its_nodes(small):
    options = resolved_options(*small.arguments("run", {"sharding": "hybrid"}), "--plan", "--ranks=8")
    assert options["sharding"] == "hybrid" and options.get("shard_group_size") is None


@pytest.mark.parametrize(
    ("flags", "sharding"),
    [
        (["--distributed_type", "hsdp"], "hybrid"),
        (["--fsdp", "hybrid_shard auto_wrap"], "hybrid"),
        (["--sharding_strategy", "HYBRID_SHARD"], "hybrid"),
        (["--fsdp_sharding_strategy", "FULL_SHARD"], "full"),
        (["--data_parallel_shard_degree", "1"], "hybrid"),
        (["--shard_group_size", "2", "--sharding", "optimizer"], "optimizer"),
    ],
    ids=str,
)
def test_other_trainers_flags_name_a_mode(flags, sharding, small):
    assert resolved_options(*small.arguments("run", {}), *flags)["sharding"] == sharding
