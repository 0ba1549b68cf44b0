"""What a user states is honoured or refused, and a run is not named after a method that it does not use."""

import json
import shutil

import pytest
from support.programs import ROOT, refused, run
from support.results import resolved_options, saved_settings
from support.small_run import metrics

SAMPLES = ROOT / "tests" / "samples"
IN_EPOCHS = {"num_training_steps": None, "max_epochs": 0.3}
IN_TOKENS = {"num_training_steps": None, "max_train_tokens": "2.2K"}


def config(folder, name, /, **options):
    (folder / name).write_text(json.dumps(options))
    return ["--config", folder / name]


def replay(first, save_dir, changes):
    words = [f"--{name}={value}" for name, value in changes.items() if value is not None]
    return ["lm-train", "--config", first / "settings.json", "--save_dir", save_dir, *words]


@pytest.mark.parametrize(
    ("first", "change"),
    [
        (IN_EPOCHS, {}),
        (IN_EPOCHS, {"max_epochs": 0.6}),
        (IN_EPOCHS, {"max_epochs": 0.2}),
        (IN_EPOCHS, {"total_batch_size": 6}),
        (IN_EPOCHS, {"max_epochs": None, "max_train_tokens": "3K"}),
        (IN_TOKENS, {"max_train_tokens": "3K"}),
        (IN_TOKENS, {"max_length": 24}),
        (IN_TOKENS, {"max_train_tokens": None, "num_training_steps": 7}),
        ({"num_training_steps": 5}, {"max_epochs": 0.2}),
    ],
)
def test_a_replay_with_a_change_has_the_length_of_the_changed_command(small, tmp_path, first, change):
    small.train(tmp_path / "first", **first)
    small.train(tmp_path / "direct", **first | change)
    run(*replay(tmp_path / "first", tmp_path / "replay", change))
    assert metrics(tmp_path / "replay") == metrics(tmp_path / "direct")
    assert bool(change) == (len(metrics(tmp_path / "replay")) != len(metrics(tmp_path / "first")))


@pytest.mark.parametrize(("edit", "updates"), [({"num_training_steps": 6}, 6), ({"max_epochs": 0.6}, 8)])
def test_a_length_that_is_edited_in_the_settings_counts(small, tmp_path, edit, updates):
    small.train(tmp_path, **IN_EPOCHS)
    settings = saved_settings(tmp_path)
    settings["options"] |= edit
    run("lm-train", *config(tmp_path, "edited.json", **settings), "--save_dir", tmp_path / "replay")
    assert len(metrics(tmp_path / "replay")) == updates


def test_more_epochs_than_a_replayed_length_allows_are_refused(finished, tmp_path):
    saying = ["settings.json", "step 12", "--num_training_steps 27"]
    refused(*replay(finished, tmp_path, {"max_epochs": 2}), saying=saying)
    run(*replay(finished, tmp_path, {"max_epochs": 2, "num_training_steps": 27}))
    assert len(metrics(tmp_path)) == 27


def test_a_run_of_the_first_release_keeps_its_bound_in_epochs_but_takes_no_larger_one(tmp_path):
    save_dir = shutil.copytree(SAMPLES / "run-v1", tmp_path / "run")
    changes = {"data_path": SAMPLES / "dataset-v1/train.h5", "model_config": save_dir / "model_2/config.json"}
    refused(*replay(save_dir, save_dir, changes | {"max_epochs": 50}), saying=["settings.json", "--max_epochs 50"])
    run(*replay(SAMPLES / "run-v1", save_dir, changes | {"max_epochs": 50, "stop_after": 3}), status=75)
    run(*replay(save_dir, save_dir, changes | {"max_epochs": 50}))
    assert (save_dir / "model_5").is_dir()


def test_printed_options_keep_a_length_in_epochs(small, tmp_path):
    printed = resolved_options(*small.arguments(tmp_path / "printed", IN_EPOCHS))
    run("lm-train", *config(tmp_path, "printed.json", **printed))
    small.train(tmp_path / "direct", **IN_EPOCHS)
    assert metrics(tmp_path / "printed") == metrics(tmp_path / "direct")


def test_every_config_counts_and_a_later_one_wins(tmp_path):
    first = config(tmp_path, "1.json", lr=0.1, seed=1, warmup_steps=1, init_from="a", max_train_tokens=99)
    second = config(tmp_path, "2.json", seed=2, warmup_steps=2, continue_from="b", num_training_steps=7)
    options = resolved_options("--warmup_steps", 3, *first, *second, "--total_batch_size", 1)
    expected = {"lr": 0.1, "seed": 2, "warmup_steps": 3, "init_from": None, "continue_from": "b"}
    expected |= {"max_train_tokens": None, "num_training_steps": 7}
    assert {name: options[name] for name in expected} == expected
    refused("lm-train", "--config", tmp_path / "absent.json", *second, saying=["absent.json"])
    refused("lm-train", *first * 17, saying=["at most 16"])


def test_a_recipe_that_would_not_be_used_is_refused(finished, tmp_path):
    twice = ["--recipe", "galore_60m", "--recipe", "fira_60m", "--print_options"]
    refused("lm-train", *twice, saying=["galore_60m", "fira_60m"])
    assert resolved_options("--recipe", "fira_60m", "--recipe", "fira_60m")["optimizer"] == "fira_adamw"
    refused(*replay(finished, tmp_path, {"recipe": "galore_60m"}), saying=["settings.json", "--recipe galore_60m"])


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"peft_model": "galore"}, "--optimizer galore_adamw"),
        ({"peft_model": "fira", "optimizer": "galore_adamw"}, "--optimizer fira_adamw"),
        ({"peft_model": "apollo"}, "--optimizer apollo_adamw"),
        ({"peft_model": "restart_lora"}, "--restart_every"),
        ({"peft_model": "restart_sltrain", "restart_every": 0}, "--peft_model sltrain"),
    ],
)
def test_a_method_that_the_run_would_not_use_is_refused(small, tmp_path, options, saying):
    small.refuse(tmp_path / "run", [saying], **options)
    assert not (tmp_path / "run").exists()


def test_new_refusals_leave_a_run_of_the_first_release_alone(tmp_path):
    """That release read only the last --config and the last --recipe, and took any label for full-rank layers."""
    save_dir = shutil.copytree(SAMPLES / "run-v1-recipe", tmp_path / "run")
    assert resolved_options("--recipe", "full_rank_60m", "--peft_model", "galore", "--save_dir", save_dir)
    last = config(tmp_path, "2.json", max_length=8, total_batch_size=2, num_training_steps=4, warmup_steps=1)
    words = ["--recipe", "galore_60m", "--recipe", "relora_warm_start_250m", *config(tmp_path, "1.json", lr=0.1), *last]
    words += [
        "--model_config",
        save_dir / "model_2" / "config.json",
        "--data_path",
        SAMPLES / "dataset-v1" / "train.h5",
    ]
    assert "only the last --config counts" in run("lm-train", *words, "--save_dir", save_dir).stderr
    assert saved_settings(save_dir)["options"]["lr"] == 5e-4 and (save_dir / "model_4").is_dir()


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({}, "adamw on full-rank layers;"),
        ({"optimizer": "galore_adamw"}, "galore_adamw on full-rank layers, rank 32;"),
        ({"optimizer": "galore_adamw", "rank": 8, "opt_rank": 2}, "galore_adamw on full-rank layers, rank 2;"),
        ({"peft_model": "sltrain", "rank": 4}, "adamw on sltrain layers, rank 4;"),
        ({"peft_model": "lora", "rank": 4, "optimizer": "fira_adamw", "opt_rank": 2}, "rank 4, projected to rank 2;"),
    ],
)
def test_the_method_line_shows_the_rank(small, tmp_path, options, line):
    assert line in small.train(tmp_path, num_training_steps=1, **options).stderr


def test_a_text_may_be_the_short_flag_for_help(small, tmp_path):
    run("lm-train", *small.arguments(tmp_path, {"num_training_steps": 1}), "--name", "-h")
    assert saved_settings(tmp_path)["options"]["name"] == "-h"
    assert run("lm-train", "--name", "x", "-h").stdout.startswith("Usage:")


def test_a_value_that_is_replaced_or_idle_is_named(small, finished, tmp_path):
    words = small.arguments(tmp_path / "run", {"num_training_steps": 1, "top_k": 3})
    log = run("lm-train", "--learning_rate", 0.25, *words).stderr
    assert "--lr takes one value, so the last counts, and not 0.25" in log and log.count("takes one value") == 1
    assert "--top_k has no effect, as there is no --prompt" in log
    log = run("lm-convert", finished, tmp_path / "export", "--dtype", "float16", "--dtype", "float32").stderr
    assert "--dtype takes one value, so the last counts, and not float16" in log


def test_the_other_programs_name_what_they_do_not_use(small, finished, tmp_path):
    (tmp_path / "notes.txt").write_text("one\n\ntwo\n")
    tokenize = ["lm-tokenize", "--tokenizer", "bytes", "--output", tmp_path]
    score = ["lm-eval", "--checkpoint", finished, "--max_length", 32, "--data_path", small.dataset]
    for words, saying in [
        ([*tokenize, "--split", "paragraph", small.tokens.with_suffix(".jsonl")], "--split has no effect"),
        ([*tokenize, "--text_field", "body", tmp_path / "notes.txt"], "--text_field has no effect"),
        (["lm-shard", "--output", tmp_path / "set.h5", "--eos_token_id", 5, small.tokens], "--eos_token_id has no"),
        ([*score, "--split", "file"], "--split has no effect"),
        ([*score, "--data_path", small.validation], f"the last counts, and not {small.dataset}"),
    ]:
        assert saying in run(*words).stderr
    twice = ["--special_tokens", "<a>", "--special_tokens", "<b>", tmp_path / "notes.txt"]
    refused("lm-tokenize", "train", "--output", tmp_path / "bpe", *twice, saying=["--special_tokens", "one list"])
