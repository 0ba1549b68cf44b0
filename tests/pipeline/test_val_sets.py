"""Several validation sets, each under its own name."""

import json
import shutil

import pytest
from support.programs import run
from support.results import resolved_options, saved_settings
from support.small_run import folder_bytes, made_up_texts, metrics
from support.small_tokenizers import save_tokenizer
from support.tokenizing import json_lines
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

SHORT = {"num_training_steps": 4, "eval_every": 2}
KEYS = ("eval_loss", "eval_perplexity", "eval_tokens", "val_data_hash")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    tokenizers = {"wiki": "bytes", "code": "bytes", "t5": save_tokenizer(folder / "tokenizer", "t5")}
    for seed, (name, tokenizer) in enumerate(tokenizers.items()):
        (folder / f"{name}.jsonl").write_bytes(json_lines(made_up_texts(20 + seed, seed)))
        run("lm-tokenize", "--tokenizer", tokenizer, "--output", folder, folder / f"{name}.jsonl")
    return folder


def named(data, *names):
    return [f"{name}={data / name}.bin" for name in names]


def scores(save_dir, suffix=""):
    lines = (line for line in metrics(save_dir) if f"eval_loss{suffix}" in line)
    return [(line["update_step"], *(line[key + suffix] for key in KEYS)) for line in lines]


def sets_of(small, *arguments, **launch):
    options = resolved_options(*small.arguments(None, {}), *arguments, **launch)
    return options["val_data_path"], options["val_set"]


@pytest.mark.parametrize("how", [{"eval_max_tokens": 200}, {"ranks": 2, "sharding": "full", "layout": "pack"}])
def test_each_set_scores_as_it_does_alone(small, data, tmp_path, how):
    paths = {"": small.validation, "/wiki": data / "wiki.bin", "/code": data / "code.bin"}
    sets = [*named(data, "wiki"), small.validation, *named(data, "code")]
    log = small.train(tmp_path / "all", **SHORT, **how, val_data_path=sets).stderr
    events = EventAccumulator(str(tmp_path / "all" / "tensorboard")).Reload()
    for suffix, path in paths.items():
        alone = tmp_path / path.stem
        small.train(alone, **SHORT, **how, val_data_path=path)
        assert scores(tmp_path / "all", suffix) == scores(alone) and len(scores(alone)) == 2
        assert folder_bytes(alone / "model_4") == folder_bytes(tmp_path / "all" / "model_4")
        assert [event.step for event in events.Tensors(f"eval_loss{suffix}")] == [2, 4]
        _, _, perplexity, tokens, _ = scores(alone)[-1]
        assert f"perplexity {perplexity:.2f}, over {tokens} tokens{suffix.replace('/', ' of ')}\n" in log
    assert "the last counts" not in log


def test_a_resume_and_a_replay_keep_the_sets_and_a_finished_run_scores_a_new_one(small, data, tmp_path):
    save_dir, options = tmp_path / "run", SHORT | {"val_data_path": named(data, "wiki", "code")}
    small.train(save_dir, **options, stop_after=2, status=75)
    small.train(save_dir, **options)
    run("lm-train", "--config", save_dir / "settings.json", "--save_dir", tmp_path / "replay")
    assert metrics(save_dir) == metrics(tmp_path / "replay")
    assert scores(save_dir) == scores(save_dir, "/wiki") != scores(save_dir, "/code")
    hashes = {name: scores(save_dir, f"/{name}")[0][-1] for name in ("wiki", "code")}
    assert saved_settings(save_dir)["val_set_hashes"] == hashes

    before = folder_bytes(save_dir)
    small.train(save_dir, **options, ranks=2)
    assert folder_bytes(save_dir) == before
    options["val_data_path"][1] = f"code={small.validation}"
    small.train(save_dir, **options, ranks=2)
    steps, *_, code_hashes = zip(*scores(save_dir, "/code"), strict=True)
    assert steps == (2, 4, 4) and code_hashes[1] != code_hashes[2]


def test_a_path_with_an_equals_sign_stays_a_path(small, data, tmp_path):
    shutil.copytree(data, tmp_path / "lang=en")
    path = "lang=en/wiki.bin"
    assert sets_of(small, "--val_data_path", "a.bin", "--val_data_path", path, cwd=tmp_path) == (path, None)
    assert sets_of(small, "--val_data_path", f"en={path}", cwd=tmp_path) == (None, [f"en={path}"])
    assert sets_of(small, "--val_set", path, cwd=tmp_path) == (None, [path])
    for absent in ("data/lang=en/val.h5", "none"):
        assert sets_of(small, "--val_data_path", absent) == (absent, None)
    run("lm-train", *small.arguments("run", SHORT | {"val_data_path": path}), cwd=tmp_path)
    assert [key for key in metrics(tmp_path / "run")[-1] if "/" in key] == [] and len(scores(tmp_path / "run")) == 2


def test_the_command_line_adds_to_a_config_and_replaces_by_name(small, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"val_data_path": ["a=1.h5", "plain.h5", "b=2.h5"]}))
    assert sets_of(small, "--config", config) == ("plain.h5", ["a=1.h5", "b=2.h5"])
    typed = [f"--val_data_path={text}" for text in ("c=3.h5", "a=4.h5", "other.h5")]
    assert sets_of(small, "--config", config, *typed) == ("other.h5", ["a=4.h5", "b=2.h5", "c=3.h5"])
    assert sets_of(small, "--config", config, "--val_set=none", typed[0]) == ("plain.h5", ["c=3.h5"])
    config.write_text(json.dumps({"val_data_path": ["1.h5", "2.h5"]}))
    small.refuse(tmp_path / "run", [config, "1.h5 and 2.h5", "NAME="], config=config)


def test_bad_names_and_bad_sets_are_refused(small, data, tmp_path):
    wiki, most = data / "wiki.bin", [f"{i:032}={data}/wiki.bin" for i in range(16)]
    cases = [([f"{name}={wiki}"], [name, "up to 32 letters"]) for name in ("", "a b", "a/b", "é", "-a", "a" * 33)]
    cases += [
        ([f"a={wiki}", f"a={small.validation}"], [wiki, small.validation, "its own name"]),
        (["a="], ["path is empty"]),
        ([wiki, *most], ["at most 16"]),
        ([wiki, "a=absent.bin"], ["a=absent.bin"]),
        ([wiki, f"seen={small.tokens}"], [f"seen={small.tokens}", "--allow_val_overlap"]),
        ([wiki, *named(data, "t5")], [data / "t5.bin", "tokenizer"]),
    ]
    for sets, saying in cases:
        small.refuse(tmp_path / "run", saying, val_data_path=sets)
    assert not (tmp_path / "run").exists()
    assert sets_of(small, *(f"--val_data_path={text}" for text in most)) == (None, most)


def test_a_plan_gives_each_sets_coverage(small, data):
    log = small.train(None, plan="true", val_data_path=named(data, "wiki", "code")).stderr
    assert str(data / "wiki.bin") in log and str(data / "code.bin") in log
