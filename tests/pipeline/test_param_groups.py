"""--param_group and --target_modules: how they are read and shown, and what every method makes of them."""

import json

import numpy as np
import pytest
from support.comparisons import check_follows, check_follows_with_state, check_same_bits
from support.methods import ALWAYS_PER_LAYER, METHODS, ONE_PASS, SHARDINGS, UPDATES, mixed_groups, options_of
from support.programs import run
from support.results import checkpoint_state, checkpoint_weights, resolved_options, saved_settings
from support.sampling import in_turn, sample

NO_DECAY, SLOW_MLP = "norm|embed_tokens weight_decay=0", "mlp lr_scale=0.5"


def written(path, value):
    path.write_text(json.dumps(value))
    return path


def test_groups_add_up_from_the_recipe_to_the_command_line(small, tmp_path):
    recipe = written(tmp_path / "recipe.json", {"options": {"param_group": NO_DECAY}})
    config = written(tmp_path / "config.json", {"param_group": [SLOW_MLP, "q_proj target=false"]})

    def groups(*typed):
        changes = {"recipe": recipe, "config": config, "param_group": list(typed)}
        return resolved_options(*small.arguments("run", changes))["param_group"]

    assert groups("head frozen=1") == [NO_DECAY, SLOW_MLP, "q_proj target=false", "head frozen=1"]
    assert groups(NO_DECAY) == [SLOW_MLP, "q_proj target=false", NO_DECAY]
    assert groups("none", SLOW_MLP) == [SLOW_MLP]
    assert groups("none") is None


def test_target_modules_are_words_or_commas_or_a_list(small, tmp_path):
    config = written(tmp_path / "config.json", {"target_modules": ["q_proj", "mlp"]})
    for words in (["--target_modules", "q_proj", "mlp"], ["--target_modules", "q_proj,mlp"], ["--config", config]):
        assert resolved_options(*words, *small.arguments("run", {}))["target_modules"] == "q_proj,mlp"


def test_a_run_is_replayed_resumed_and_compared_with_its_groups(small, tmp_path):
    groups = [NO_DECAY, "embed_tokens frozen=true"]
    whole, parts, replay, plain = (tmp_path / name for name in ("whole", "parts", "replay", "plain"))
    small.train(whole, param_group=groups)
    assert saved_settings(whole)["options"]["param_group"] == groups
    run("lm-train", "--config", whole / "settings.json", "--save_dir", replay)
    check_same_bits(replay, whole)
    small.train(parts, param_group=groups, stop_after=5, status=75)
    for other in (None, groups[:1]):
        small.refuse(parts, ["was trained with --param_group", NO_DECAY], param_group=other)
    small.train(parts, param_group=groups)
    check_same_bits(parts, whole)
    small.train(plain, stop_after=5, status=75)
    small.refuse(plain, ["was trained with --param_group unset"], param_group=groups)
    assert NO_DECAY in run("lm-eval", "compare", whole, plain).stdout


@pytest.mark.parametrize(("group", "keeps_state"), [(SLOW_MLP, True), ("mlp frozen=1", True), ("none", False)])
def test_a_continued_run_keeps_the_state_unless_a_tensor_lacks_it(group, keeps_state, small, runs, tmp_path):
    frozen = "embed_tokens frozen=true"
    first = runs.train("adamw", param_group=frozen)
    options = options_of("adamw", tmp_path, param_group=[frozen, group], num_training_steps=UPDATES + 1)
    log = small.train(tmp_path / "run", continue_from=first, **options).stderr
    assert ("other parameter groups'" in log) != keeps_state
    steps = checkpoint_state(tmp_path / "run", UPDATES + 1)["lm_head.weight"]["step"]
    assert steps == (UPDATES + 1 if keeps_state else 1)


def test_a_tensor_that_leaves_the_matrix_rule_does_not_keep_its_rotated_moments(small, runs, tmp_path):
    options = options_of("soap", tmp_path, param_group="up_proj target=false", num_training_steps=UPDATES + 1)
    log = small.train(tmp_path / "run", continue_from=runs.train("soap"), **options).stderr
    assert "other parameter groups'" in log
    state = checkpoint_state(tmp_path / "run", UPDATES + 1)["model.layers.0.mlp.up_proj.weight"]
    assert state.keys() == {"exp_avg", "exp_avg_sq", "step"} and state["step"] == 1


@pytest.mark.parametrize("name", ["adam_mini", "mars"])
def test_a_groups_decay_wins_over_a_methods_own_for_norm_weights(name, runs):
    """The two runs share their first step's gradient, so the weights differ by that step's decay of ones."""
    common = {"scheduler": "constant", "warmup_steps": 0, "lr": 0.01, "lr_1d": 0.01, "save_every": 1}
    with_decay, without = (runs.train(name, **common, param_group=f"norm weight_decay={decay}") for decay in (0.5, 0))
    difference = (
        checkpoint_weights(without, 1)["model.norm.weight"] - checkpoint_weights(with_decay, 1)["model.norm.weight"]
    )
    assert difference == pytest.approx(0.005, abs=1e-6)


def test_the_log_and_the_plan_show_each_group(small, tmp_path):
    groups = {"param_group": [r"layers\.1\.mlp\.up frozen=true", "input_layernorm weight_decay=0"]}
    plan, plain = (json.loads(small.train(tmp_path, plan=1, json=1, **changes).stdout) for changes in (groups, {}))
    first, second = plan["param_groups"]
    name = "model.layers.1.mlp.up_proj.weight"
    assert first["tensors"] == [{"name": name, "shape": [75, 40], "frozen": True, "target": False}]
    assert (first["parameters"], first["trainable_parameters"], second["trainable_parameters"]) == (3000, 0, 80)
    assert plan["trainable_parameters"] == plain["trainable_parameters"] - 3000
    assert plan["checkpoint_bytes"] == plain["checkpoint_bytes"] - 3000 * 8 - 8
    assert plan["memory"]["gradients"] <= plain["memory"]["gradients"] - 3000 * 4
    for text in (small.train(tmp_path, plan=1, **groups).stdout, small.train(tmp_path / "run", **groups).stderr):
        assert "frozen=true': 1 tensor, 3000 parameters, 0 trained" in text and f"{name} [75, 40], frozen" in text
        assert "2 x model.layers.*.input_layernorm.weight [40]" in text


@pytest.mark.parametrize(
    ("name", "changes", "saying"),
    [
        ("adamw", {"param_group": "nrom lr_scale=2"}, "matches no tensor"),
        ("adamw", {"param_group": "norm"}, "a pattern and then settings"),
        ("adamw", {"param_group": "norm embed lr_scale=2"}, "'embed' is no key=value"),
        ("adamw", {"param_group": "norm lr=2"}, "'lr' is no key"),
        ("adamw", {"param_group": "norm lr_scale=-1"}, "lr_scale: -1 is too small"),
        ("adamw", {"param_group": "norm weight_decay=nan"}, "is not a number"),
        ("adamw", {"param_group": "norm frozen=maybe"}, "frozen: 'maybe'"),
        ("adamw", {"param_group": "norm frozen=0 frozen=1"}, "frozen is set twice"),
        ("adamw", {"param_group": "(norm frozen=1"}, "give a regular expression"),
        ("adamw", {"param_group": "a frozen=1\nb frozen=1"}, "several lines"),
        ("adamw", {"param_group": "n" * 1024 + " frozen=1"}, "at most 256 groups of 1024 bytes"),
        ("adamw", {"param_group": ". frozen=true"}, "every tensor is frozen"),
        ("muon", {"param_group": "norm target=true"}, "is a vector"),
        ("muon", {"target_modules": "attn,mpl"}, "'mpl' is in the name of no linear layer"),
        ("lora", {"target_modules": "attn,lm_head"}, "'lm_head' is in the name of no linear layer"),
        ("lora", {"param_group": r"q_proj\.weight frozen=false"}, "--peft_model freezes all"),
        ("relora", {"param_group": "lora_A frozen=true"}, "a merge would change the frozen"),
        ("restart_lora", {"param_group": "lora_B frozen=true"}, "a restart would change the frozen"),
        ("loro_optimizer", {"param_group": "lora_B lr_scale=2"}, "both factors"),
        ("loro_optimizer", {"param_group": "lora_B frozen=true"}, "both factors"),
        ("loro_optimizer", {"param_group": "lm_head target=true"}, "targets are factors"),
        ("golore", {"param_group": "q_proj target=false"}, "the GoLore layer"),
        ("golore", {"param_group": r"q_proj\.weight frozen=true"}, "the GoLore layer"),
        ("golore", {"param_group": "q_proj.lora frozen=true"}, "the GoLore layer"),
    ],
)
def test_bad_groups_are_refused_by_a_run_and_by_its_plan(name, changes, saying, small, tmp_path):
    for plan in (None, "true"):
        small.refuse(tmp_path / "run", [saying], plan=plan, **options_of(name, tmp_path, **changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", sample(METHODS, 8, first=1))
def test_a_group_of_all_tensors_equals_the_flags(name, runs):
    """Halving is exact, so the bits are equal."""
    rates = {"lr": METHODS[name].get("lr", 3e-3), "muon_lr": 0.01, "lr_1d": 2e-3}
    exempt = ["norm weight_decay=0"] if name == "adam_mini" else []
    found = runs.train(name, **rates, param_group=[". lr_scale=0.5 weight_decay=0.03", *exempt])
    halved = {key: value / 2 for key, value in rates.items()}
    expected = runs.train(name, **halved, weight_decay=0.03, weight_decay_1d=0.03)
    ours, theirs = (checkpoint_weights(save_dir, UPDATES) for save_dir in (found, expected))
    assert [key for key in theirs if not np.array_equal(ours[key], theirs[key])] == []


def test_tensors_that_are_no_targets_take_the_plain_rule(runs):
    check_same_bits(runs.train("muon", param_group=". target=false"), runs.train("adamw"))
    by_modules = runs.train("galore_adamw", target_modules="q_proj,down,lm_head,attention")
    check_same_bits(by_modules, runs.train("galore_adamw", param_group=[". target=0", "q_proj|down|head target=1"]))
    projected = {name.split(".")[-2] for name, state in checkpoint_state(by_modules, UPDATES).items() if len(state) > 3}
    assert projected == {"q_proj", "down_proj", "lm_head"}


@pytest.mark.parametrize("name", ["scale", "adam_mini"])
def test_target_false_reaches_a_head_that_takes_the_matrix_rule_by_default(name, runs):
    plain, usual = (runs.train(name, param_group=group) for group in ("lm_head target=false", None))
    assert "exp_avg_sq" in checkpoint_state(plain, UPDATES)["lm_head.weight"]
    assert "exp_avg_sq" not in checkpoint_state(usual, UPDATES)["lm_head.weight"]


SPECIAL = ["golore", "relora", "loro_optimizer", "restart_sltrain", "muon", "galore_adamw", "adamw"]
MIXED = SPECIAL + sample([name for name in METHODS if name not in SPECIAL], 17)


@pytest.mark.parametrize(("name", "sharding"), in_turn(MIXED, *SHARDINGS[::-1]))
def test_mixed_groups_follow_one_rank_and_frozen_tensors_stay(name, sharding, runs):
    expected = runs.reference(name, **mixed_groups(name))
    accumulation = {} if name in ALWAYS_PER_LAYER else {"batch_size": 2}
    found = runs.train(name, **mixed_groups(name), **accumulation, sharding=sharding, ranks=2)
    check_follows_with_state(found, expected, "float32")
    first, last = checkpoint_weights(expected, 1), checkpoint_weights(found, UPDATES)
    frozen = [key for key in first if ".layers.1." in key]
    assert frozen and all(np.array_equal(first[key], last[key]) for key in frozen)
    trained = checkpoint_state(found, UPDATES)
    assert not trained.keys() & frozen and "model.layers.0.self_attn.k_proj.weight" in trained


@pytest.mark.parametrize("change", [{"project_early": "true"}, {"per_layer": "true"}])
def test_mixed_groups_follow_the_plain_run_under_the_memory_options(change, runs):
    options = mixed_groups("galore_adamw") | ONE_PASS
    options["param_group"] = [*options["param_group"], "embed_tokens frozen=false target=true"]
    found = runs.train("galore_adamw", **options, **change, sharding="full", ranks=2)
    check_follows(found, runs.reference("galore_adamw", **options), "float32")
