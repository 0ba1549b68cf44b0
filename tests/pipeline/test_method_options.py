"""How the methods' flags act together, with recipes, and in replays."""

import json

import pytest
from support.methods import ONE_PASS
from support.programs import run
from support.results import checkpoint_weights
from support.small_run import folder_bytes, metrics

LORO = {"optimizer": "loro_optimizer", "peft_model": "low-rank", "rank": 8}


@pytest.mark.parametrize(
    ("first", "change"),
    [({}, {"optimizer": "galore_adamw"}), (LORO, {"rank": 4}), (LORO, {"optimizer": "adamw"})],
)
def test_a_replay_with_a_change_derives_its_defaults_again(small, tmp_path, first, change):
    small.train(tmp_path / "first", **first)
    small.train(tmp_path / "direct", **first | change)
    words = [f"--{name}={value}" for name, value in change.items()]
    run("lm-train", "--config", tmp_path / "first/settings.json", "--save_dir", tmp_path / "replay", *words)
    assert folder_bytes(tmp_path / "replay/model_12") == folder_bytes(tmp_path / "direct/model_12")


def test_an_edited_default_counts_in_a_replay(small, tmp_path):
    small.train(tmp_path, num_training_steps=1)
    settings = json.loads((tmp_path / "settings.json").read_text())
    settings["options"]["adam_eps"] = 1e-3
    (tmp_path / "edited.json").write_text(json.dumps(settings))
    assert (
        json.loads(run("lm-train", "--config", tmp_path / "edited.json", "--print_options").stdout)["adam_eps"] == 1e-3
    )


@pytest.mark.parametrize("layers", ["restart_lora", "sltrain"])
def test_factors_still_learn_after_a_restart_at_zero(small, tmp_path, layers):
    """Update 1 has a rate of 0, so B is still 0 when it is factored."""
    small.train(tmp_path, peft_model=layers, rank=4, restart_every=1, num_training_steps=3)
    assert all(tensor.any() for name, tensor in checkpoint_weights(tmp_path, 3).items() if "lora_" in name)


def test_every_reset_after_a_warm_start_has_its_ramp(small, tmp_path):
    small.train(tmp_path / "dense", num_training_steps=5)
    relora = {"peft_model": "relora", "rank": 4, "relora": 10, "cycle_length": 10, "restart_warmup_steps": 20}
    options = {"scheduler": "cosine_restarts", "num_training_steps": 20, "continue_from": tmp_path / "dense"}
    assert "warning" not in small.train(tmp_path / "relora", **relora, **options).stderr
    lines = metrics(tmp_path / "relora")
    assert [line["update_step"] for line in lines if line["lr"] == 0] == [6, 16]
    assert next(line["update_step"] for line in lines if line["n_optimizer_resets"]) == 16


def test_loros_exact_steps_follow_a_new_schedule(small, tmp_path):
    options = LORO | {"scheduler": "cosine_loro", "loro_period": 10, "warmup_steps": 0}
    small.train(tmp_path / "first", **options)
    origin = {"continue_from": tmp_path / "first", "reset_schedule": "true"}
    small.train(tmp_path / "second", **options, **origin, num_training_steps=34)
    lines = [json.loads(line) for line in (tmp_path / "second/metrics.jsonl").read_text().splitlines()]
    assert [line["update_step"] for line in lines if "refresh_seconds" in line] == [22, 32]
    assert [line["update_step"] for line in lines if line["lr"] < 1e-8] == [23, 33]


def test_another_name_for_the_same_steps_keeps_the_state(small, tmp_path):
    small.train(tmp_path / "first", optimizer="adam8bit", num_training_steps=2)
    options = ONE_PASS | {"optimizer": "adam8bit_per_layer", "continue_from": tmp_path / "first"}
    log = small.train(tmp_path / "second", **options).stderr
    assert "continuing" in log and "warm start" not in log


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("relora_60m --relora 500", {"relora": 500, "cycle_length": 500}),
        ("relora_60m --relora 500 --cycle_length 1000", {"relora": 500, "cycle_length": 1000}),
        ("loro_60m --cycle_length 100", {"loro_period": None, "cycle_length": 100}),
    ],
)
def test_a_recipes_periods_follow_the_users(words, expected):
    options = json.loads(run("lm-train", "--print_options", "--recipe", *words.split()).stdout)
    assert {name: options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        ({"optimizer": "sgd", "adam_beta1": 0.5}, "--adam_beta1 has no effect"),
        ({"optimizer": "adafactor", "adam_eps": 1e-3}, "--adam_eps has no effect"),
        ({"galore_scale": 0.25}, "--galore_scale has no effect"),
        ({"sp_ratio": 0.1}, "--sp_ratio has no effect"),
        ({"peft_model": "lora", "train_scaling": "true", "lora_alpha": 4}, "--lora_alpha has no effect"),
        ({"optimizer": "apollo_adamw", "svd_method": "randomized"}, "--svd_method has no effect"),
        ({"optimizer": "golore_adamw", "rand_ratio": 80}, "no basis is random"),
        ({"peft_model": "relora", "relora": 5, "cycle_length": 20}, "not every merge"),
        (
            {"peft_model": "relora", "relora_reset": "all", "scheduler": "linear", "cycle_length": 3},
            "--cycle_length has no",
        ),
        ({"no_kv_heads": 1}, "would build 4"),
    ],
)
def test_a_flag_that_does_not_do_what_it_seems_to_gets_one_notice(small, tmp_path, options, notice):
    assert small.train(tmp_path, num_training_steps=1, **options).stderr.count(notice) == 1


@pytest.mark.parametrize(("optimizer", "flag"), [("adafactor", "beta1"), ("muon", "muon_momentum")])
def test_a_momentum_that_would_take_in_nothing_is_refused(small, tmp_path, optimizer, flag):
    small.refuse(tmp_path, [f"--{flag}", "too large"], optimizer=optimizer, **{flag: 1})
