"""Which real runs lm-eval compare takes for seeds of one setting, and under which labels their scores appear."""

import json
import re
import shutil

import pytest
from support.comparing import Page, compare
from support.programs import ROOT, run
from support.results import reseal, saved_settings
from support.small_run import CONFIG, made_up_texts, metrics
from support.tokenizing import json_lines

SAMPLES = ROOT / "tests" / "samples"
ADDED_SETTINGS = (
    "defaults_version",
    "model",
    "source",
    "last_named_source",
    "changed_options",
    "unlabelled_evaluations",
)
LABEL = ("val_data_hash", "layout", "max_length")


@pytest.fixture
def train(small, tmp_path):
    def train(name, **changes):
        options = {"num_training_steps": 2, "warmup_steps": 0, "total_batch_size": 2, "max_length": 16} | changes
        small.train(tmp_path / name, status=75 if "stop_after" in changes else 0, **options)
        return tmp_path / name

    return train


def config(path, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(CONFIG | changes))
    return path


def table(*runs):
    return {row["run"]: (int(row["seeds"]), row["method"]) for row in compare(*runs)[0]}


def as_first_release(save_dir):
    """Takes out of a run's files what the first release did not write."""
    settings = {key: value for key, value in saved_settings(save_dir).items() if key not in ADDED_SETTINGS}
    (save_dir / "settings.json").write_text(json.dumps(settings))
    lines = map(json.loads, (save_dir / "metrics.jsonl").read_text().splitlines())
    lines = [{key: line[key] for key in line if key not in LABEL} for line in lines]
    (save_dir / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for path in save_dir.glob("model_*/training_state.json"):
        state = json.loads(path.read_text())
        del state["source"], state["settings"]["defaults_version"]
        path.write_text(json.dumps(state))
        reseal(path.parent)
    return save_dir


def delete_checkpoints(*runs):
    for checkpoint in [path for save_dir in runs for path in save_dir.glob("model_*")]:
        shutil.rmtree(checkpoint)


def test_a_model_is_known_by_its_content(train, tmp_path):
    path = tmp_path / "m" / "config.json"
    runs = [
        train("same-1", seed=1, model_config=config(path)),
        train("same-2", seed=2, model_config=config(tmp_path / "other.json", rope_theta=10000, eos_token_id=3)),
        train("same-3", seed=3, model_config=config(path, num_hidden_layers=5), no_of_decoder_layers=2),
        train("theta", seed=4, model_config=config(path, rope_theta=500)),
        train("wide", seed=5, model_config=config(path, initializer_range=0.2)),
    ]
    expected = {
        "same-*": (3, "adamw, rope_theta 10000.0, initializer_range 0.08"),
        "theta": (1, "adamw, rope_theta 500.0, initializer_range 0.08"),
        "wide": (1, "adamw, rope_theta 10000.0, initializer_range 0.2"),
    }
    for save_dir in (runs[0], runs[3]):
        as_first_release(save_dir)
    delete_checkpoints(runs[1], runs[2], runs[4])
    assert table(*runs) == expected
    assert table(runs[1], runs[3]) == {
        "same-2": (1, "adamw, model_config other.json"),
        "theta": (1, "adamw, model_config config.json"),
    }


def test_a_config_that_is_edited_before_a_resume_does_not_change_the_run_s_model(train, tmp_path):
    path = tmp_path / "config.json"
    train("a-1", seed=1, model_config=config(path), stop_after=1)
    runs = train("a-2", seed=2, model_config=path), train("a-1", seed=1, model_config=config(path, initializer_range=1))
    assert table(*runs) == {"a-*": (2, "adamw")}


def test_a_replay_with_another_seed_shares_the_row(train, tmp_path):
    first = train("s-1", seed=1, num_training_steps=None, max_train_tokens=64)
    run("lm-train", "--config", first / "settings.json", "--seed", 2, "--save_dir", tmp_path / "s-2")
    assert table(first, tmp_path / "s-2", train("s-3", seed=3)) == {"s-*": (3, "adamw")}


def test_older_runs_without_checkpoints_pool_by_their_whole_path_and_say_so(train, tmp_path):
    first, second = config(tmp_path / "a" / "config.json"), config(tmp_path / "b" / "config.json", rope_theta=500)
    runs = [
        as_first_release(train(f"s-{i}", seed=i, model_config=path)) for i, path in enumerate([first, first, second])
    ]
    delete_checkpoints(*runs)
    assert table(*runs) == {"s-*": (2, f"adamw, model_config {first}"), "s-2": (1, f"adamw, model_config {second}")}
    (warning,) = compare(*runs)[1]
    assert "s-*: its seeds are pooled by the path of --model_config" in warning


def test_a_run_that_is_older_than_an_option_had_its_default(train):
    older, default, other = train("s-1", seed=1), train("s-2", seed=2), train("other", seed=3, adam_beta2=0.9)
    settings = saved_settings(as_first_release(older))
    del settings["options"]["adam_beta2"]
    (older / "settings.json").write_text(json.dumps(settings))
    assert table(other, older, default) == {
        "s-*": (2, "adamw, adam_beta2 0.999"),
        "other": (1, "adamw, adam_beta2 0.9"),
    }
    assert table(other, older).keys() == {"other", "s-1"}


def test_branches_pool_if_their_trunks_differ_only_in_their_seeds(train, tmp_path):
    def branch(name, source, steps=3, **changes):
        return train(name, continue_from=source, num_training_steps=steps, **changes)

    trunks = [train(f"trunks/{seed}", seed=seed, save_every=1, batch_size=1 + seed) for seed in range(3)]
    faster = train("trunks/faster", seed=3, lr=0.01)
    as_first_release(trunks[1])
    kept = shutil.move(trunks[2] / "model_2", tmp_path / "trunks" / "kept")
    own = [branch("b-0", trunks[0], seed=0), branch("b-1", trunks[1], seed=0)]
    others = [branch("early", trunks[0] / "model_1", seed=4), branch("faster", faster, seed=3)]
    own.append(branch("b-3", kept, seed=2))
    shutil.rmtree(tmp_path / "trunks")
    assert table(*own, *others) == {
        "b-*": (3, "adamw, continue_from step 2, source lr 0.003"),
        "early": (1, "adamw, continue_from step 1, source lr 0.003"),
        "faster": (1, "adamw, continue_from step 2, source lr 0.01"),
    }

    for name, source in (("c-0", own[0]), ("c-1", own[2]), ("chained", others[1])):
        branch(name, source, steps=5, stop_after=4)
        shutil.rmtree(source)
    assert table(*(branch(name, tmp_path / name, steps=5) for name in ("c-0", "c-1", "chained"))) == {
        "c-*": (2, "adamw, source 2 lr 0.003"),
        "chained": (1, "adamw, source 2 lr 0.01"),
    }


def test_first_weights_are_known_by_their_content(train, tmp_path):
    base, export = as_first_release(train("base")), tmp_path / "export"
    bare = shutil.copytree(base / "model_2", tmp_path / "copies" / "bare")
    run("lm-convert", base, export)
    moved = shutil.copytree(export, tmp_path / "moved")
    runs = [train(f"ckpt-{seed}", seed=seed, init_from=source) for seed, source in enumerate([bare, base])]
    runs += [train(f"hf-{seed}", seed=seed, init_from=source) for seed, source in enumerate([export, moved])]
    run("lm-convert", runs[0], export)
    runs.append(train("replaced", seed=9, init_from=export))
    first, second = (saved_settings(runs[i])["source"]["weights_hash"][:8] for i in (2, 4))
    assert first != second and table(*runs) == {
        "ckpt-*": (2, "adamw, init_from step 2"),
        "hf-*": (2, f"adamw, init_from export ({first})"),
        "replaced": (1, f"adamw, init_from export ({second})"),
    }


def test_older_branches_of_one_path_pool_only_if_they_left_it_at_one_step(train):
    trunk = train("trunk", num_training_steps=3, stop_after=1)
    early = train("early", seed=1, continue_from=trunk, num_training_steps=4)
    train("trunk", num_training_steps=3)
    late = [train(f"late-{seed}", seed=seed, continue_from=trunk, num_training_steps=4) for seed in (2, 3)]
    shutil.rmtree(trunk)
    assert table(*map(as_first_release, [early, *late])) == {
        "early": (1, f"adamw, continue_from {trunk} at step 1"),
        "late-*": (2, f"adamw, continue_from {trunk} at step 3"),
    }


def test_older_branches_are_traced_to_trunks_that_are_still_there(small, tmp_path):
    def train(name, **changes):
        options = {"warmup_steps": 0, "total_batch_size": 2, "max_length": 16} | changes
        small.train(name, prefix=["env", "-C", tmp_path / "work"], **options)
        return tmp_path / "work" / name

    (tmp_path / "work").mkdir()
    for name, seed, lr in (("b-1", 1, 0.003), ("b-2", 2, 0.003), ("faster", 3, 0.01)):
        as_first_release(train(f"trunks/{name}", seed=seed, lr=lr, num_training_steps=1))
        branch = train(f"runs/{name}", seed=seed, continue_from=f"trunks/{name}", num_training_steps=2)
        if seed > 1:
            as_first_release(branch)
    runs = sorted((tmp_path / "work").rename(tmp_path / "moved").glob("runs/*"))
    assert table(*runs) == {"b-*": (2, "adamw, source lr 0.003"), "faster": (1, "adamw, source lr 0.01")}
    assert any("b-*: its seeds are pooled by the path of --continue_from" in line for line in compare(*runs)[1])


def test_a_row_is_named_after_what_its_runs_trained(train):
    def mislabelled(name, label, **changes):
        save_dir = as_first_release(train(name, **changes))
        settings = saved_settings(save_dir)
        settings["options"]["peft_model"] = label
        (save_dir / "settings.json").write_text(json.dumps(settings))
        return save_dir

    galore = {"optimizer": "galore_adamw", "rank": 4}
    runs = [train("g-1", seed=1, **galore), train("g-2", seed=2, peft_model="galore", **galore)]
    runs += [train("a-1", seed=1), mislabelled("a-2", "apollo", seed=2)]
    runs.append(mislabelled("never", "restart_sltrain", peft_model="sltrain", rank=4))
    runs.append(train("restarts", peft_model="restart_lora", rank=4, restart_every=1))
    assert table(*runs) == {
        "g-*": (2, "galore_adamw, rank 4"),
        "a-*": (2, "adamw"),
        "never": (1, "sltrain + adamw, rank 4"),
        "restarts": (1, "restart_lora + adamw, rank 4"),
    }


def test_8_bit_runs_of_the_first_release_are_no_seeds_of_later_ones(train):
    runs = [train(f"s-{seed}", seed=seed, optimizer="adam8bit") for seed in range(3)]
    as_first_release(runs[0])
    assert table(*runs) == {"s-0": (1, "adam8bit, first_release true"), "s-*": (2, "adam8bit")}


def test_the_samples_of_records_with_and_without_labels_open_whole(tmp_path):
    """These are two seeds that continue run-v1. The first release wrote run-v1-scores."""
    runs = SAMPLES / "run-v1-scores", SAMPLES / "run-v1-labels"
    (row,), _ = compare(*runs)
    scores = [metrics(save_dir)[-1] for save_dir in runs]
    assert (row["seeds"], row["eval_update"]) == ("2", "4")
    assert float(row["perplexity"]) == pytest.approx(sum(line["eval_perplexity"] for line in scores) / 2, rel=1e-5)
    assert saved_settings(runs[0])["val_data_hash"] == scores[1]["val_data_hash"]
    assert scores[1]["val_data_hash"] in card_of(runs[1], tmp_path / "export")

    data = ["--data_path", SAMPLES / "dataset-v1" / "train.h5", "--max_length", 8, "--total_batch_size", 2]
    steps = ["--num_training_steps", 5, "--warmup_steps", 0]
    run("lm-train", "--continue_from", runs[1], "--save_dir", tmp_path / "next", *data, *steps)
    source = saved_settings(tmp_path / "next")["source"]
    assert [(x["options"]["seed"], x["source"] is None) for x in source["runs"]] == [(2, False), (42, True)]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A second set of validation data."""
    folder = tmp_path_factory.mktemp("other")
    (folder / "other.jsonl").write_bytes(json_lines(made_up_texts(20, 7)))
    run("lm-tokenize", "--tokenizer", "bytes", "--output", folder, folder / "other.jsonl")
    return folder / "other.bin"


def data_hash(path):
    return json.loads(run("lm-shard", "info", "--json", path).stdout)["data_hash"]


def card_of(checkpoint, folder):
    run("lm-convert", checkpoint, folder)
    return (folder / "README.md").read_text()


@pytest.mark.parametrize("is_older", [False, True])
def test_a_score_keeps_the_hash_of_its_data_through_resumes(small, train, other, tmp_path, is_older):
    scored = {"num_training_steps": 7, "eval_every": 2, "layout": "pack", "eval_max_tokens": 64}
    first, second = data_hash(small.validation), data_hash(other)
    save_dir = train("a", stop_after=5, val_data_path=small.validation, save_every=4, **scored)
    if is_older:
        as_first_release(save_dir)
    scored["eval_every"] = 0
    train("a", stop_after=6, val_data_path=other, **scored)
    on_other = train("b", seed=2, val_data_path=other, **scored)
    rows, warnings = compare(save_dir, on_other)
    assert len(rows) == 2 and f"validation data: a has {first}, but b has {second}" in warnings[0]

    train("a", val_data_path=other, **scored)
    (row,), (warning,) = compare(save_dir, on_other, "--html", tmp_path / "page.html")
    assert (row["seeds"], row["eval_update"]) == ("2", "7")
    assert re.search(f"a: 2 of its scores .*: step 4 scored .* {first} .*, but step 7 scored .* {second} ", warning)
    assert [len(line) for line in Page((tmp_path / "page.html").read_text()).lines()[2:4]] == [1, 1]
    for step, shown, absent in ((6, first, second), (7, second, first)):
        card = card_of(save_dir / f"model_{step}", tmp_path / "export")
        assert shown in card and absent not in card


def test_seeds_that_were_scored_on_other_tokens_do_not_pool(small, train):
    scored = {"val_data_path": small.validation, "eval_every": 1, "layout": "pack", "num_training_steps": 3}
    train("a", seed=1, eval_max_tokens=64, stop_after=1, **scored)
    behind = train("a", seed=1, eval_max_tokens=128, stop_after=2, **scored | {"eval_every": 0})
    whole = train("b-1", seed=2, eval_max_tokens=128, **scored)
    unscored = train("b-2", seed=3, eval_max_tokens=128, stop_after=1, **scored | {"eval_every": 0})
    few, many = (next(x["eval_tokens"] for x in metrics(r) if "eval_loss" in x) for r in (behind, whole))
    assert table(behind, whole, unscored) == {
        "a": (1, f"adamw, eval_tokens {few}"),
        "b-*": (2, f"adamw, eval_tokens {many}"),
    }


def test_second_phases_in_place_pool_and_leave_out_scores_of_another_length(small, train, other):
    scored = {"val_data_path": small.validation, "layout": "stream", "eval_max_tokens": 64}
    phase = {"data_path": other, "reset_schedule": "true", "max_length": 32, "num_training_steps": 4}
    for name, seed in (("a-1", 1), ("a-2", 2)):
        train(name, seed=seed, **scored)
    train("a-1", seed=1, stop_after=3, **scored, **phase)
    runs = train("a-1", seed=1, **scored, **phase), train("a-2", seed=2, **scored, **phase)
    assert [line["eval_tokens"] for line in metrics(runs[0]) if "eval_loss" in line] == [64, 64]
    (row,), warnings = compare(*runs)
    assert row["seeds"] == "2" and ["sequences of 16, but step 4 scored" in line for line in warnings] == [True, True]


def test_a_finished_run_scores_other_validation_data_once(small, train, other, tmp_path):
    for path in (small.validation, small.validation, other, other):
        save_dir = train("a", val_data_path=path, ranks=2 if path == other else 1)
    scores = [(line["update_step"], line["val_data_hash"]) for line in metrics(save_dir) if "eval_loss" in line]
    assert scores == [(2, data_hash(small.validation)), (2, data_hash(other))]
    assert data_hash(other) in card_of(save_dir, tmp_path / "export")


def test_the_card_gives_no_hash_where_the_first_release_lost_it(small, train, other, tmp_path):
    train("a", val_data_path=small.validation, eval_every=1, stop_after=1)
    save_dir = train("a", val_data_path=other)
    card = card_of(as_first_release(save_dir) / "model_1", tmp_path / "export")
    assert "validation tokens, at step 1" in card and "Validation data hash" not in card
