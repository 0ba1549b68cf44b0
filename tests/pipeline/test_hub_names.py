"""A hub name stands for a snapshot in Hugging Face's local cache."""

import json
import shutil

import pytest
from support.hub_cache import only, put_in_cache
from support.programs import refused, run
from support.small_run import folder_bytes, metrics
from support.small_tokenizers import BYTES, save_tokenizer

TEXT = "the thing"


def encode(name, env, **options):
    return run("lm-tokenize", "encode", "--tokenizer", name, TEXT, env=env, **options).stdout


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folders = {kind: save_tokenizer(tmp_path_factory.mktemp(kind), kind) for kind in ("t5", "gpt2")}
    assert encode(folders["t5"], {}) != encode(folders["gpt2"], {})
    return folders


@pytest.fixture(scope="module")
def export(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    small.train(folder / "run", num_training_steps=3)
    run("lm-convert", folder / "run", folder / "export")
    return folder / "export"


def test_each_variable_beats_the_later_ones(kinds, tmp_path):
    caches = {"HOME": ".cache/huggingface/hub", "XDG_CACHE_HOME": "huggingface/hub", "HF_HOME": "hub"}
    caches |= {"HUGGINGFACE_HUB_CACHE": "", "HF_HUB_CACHE": ""}
    env = only()
    for number, (variable, below) in enumerate(caches.items()):
        folder = kinds["t5" if number % 2 else "gpt2"]
        put_in_cache(tmp_path / variable / below, "lab/tok", folder)
        env[variable] = str(tmp_path / variable)
        assert encode("lab/tok", env) == encode(folder, {}), variable
    for spelling in ("~/HF_HOME", "$HOME/HF_HOME", "${HOME}/HF_HOME"):
        assert encode("lab/tok", only(HOME=tmp_path, HF_HOME=spelling)) == encode(kinds["gpt2"], {})


@pytest.mark.parametrize("cached", ["t5-base", "google-t5/t5-base"])
def test_a_name_from_before_owners(cached, kinds, tmp_path):
    put_in_cache(tmp_path, "another/t5-base", kinds["gpt2"])
    refused(
        "lm-tokenize", "encode", "--tokenizer=t5-base", TEXT, saying=["hf download"], env=only(HF_HUB_CACHE=tmp_path)
    )
    put_in_cache(tmp_path, cached, kinds["t5"])
    for name in ("t5-base", "google-t5/t5-base"):
        assert encode(name, only(HF_HUB_CACHE=tmp_path)) == encode(kinds["t5"], {})


def test_refs_revisions_and_a_local_path(kinds, tmp_path):
    env, t5, gpt2 = only(HF_HUB_CACHE=tmp_path), encode(kinds["t5"], {}), encode(kinds["gpt2"], {})
    put_in_cache(tmp_path, "lab/tok", kinds["t5"], "b" * 40)
    put_in_cache(tmp_path, "lab/tok", kinds["gpt2"], "c" * 40, "refs/pr/1")
    assert [encode(f"lab/tok{at}", env) for at in ("", "@refs/pr/1", "@" + "c" * 40)] == [t5, gpt2, gpt2]
    shutil.copytree(kinds["gpt2"], tmp_path / "lab/tok")
    assert encode("lab/tok", env, cwd=tmp_path) == gpt2


def test_a_missing_name_gets_its_command_and_a_path_does_not(tmp_path):
    (tmp_path / "runs").mkdir()
    options = {"env": only(HF_HUB_CACHE=tmp_path / "cache"), "cwd": tmp_path}
    saying = ["check the path", tmp_path / "cache", "hf download lab/tok --include '*.json'", "--revision v2"]
    refused("lm-tokenize", "encode", "--tokenizer", "lab/tok@v2", TEXT, saying=saying, **options)
    assert refused("lm-convert", "lab/model", "out", saying=["no such folder"], **options).endswith(
        "download lab/model"
    )
    for path in ("runs/typo", "./typo", "a/b/c", "typo/", "typo.json", "a b", "a/../b", "x" * 500):
        assert "hf download" not in refused("lm-convert", path, "out", saying=[], **options)
    assert not (tmp_path / "cache").exists()


def test_an_incomplete_snapshot(export, tmp_path):
    def lacks(what, *words):
        refused(*words, saying=[f"lacks {what}", "hf download lab/model"], env=only(HF_HUB_CACHE=tmp_path))

    snapshot = put_in_cache(tmp_path, "lab/model", export)
    convert = ["lm-convert", "lab/model", tmp_path / "out"]
    (snapshot / "model.safetensors").unlink()
    lacks("the weights", *convert)
    assert encode("lab/model", only(HF_HUB_CACHE=tmp_path)) == encode("bytes", {})
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "part-2.safetensors"}}))
    lacks("part-2.safetensors", *convert)
    (snapshot / "tokenizer.json").unlink()
    lacks("a tokenizer", "lm-tokenize", "encode", "--tokenizer=lab/model", TEXT)
    (snapshot / "tokenizer_config.json").resolve().unlink()
    lacks("tokenizer_config.json", "lm-tokenize", "encode", "--tokenizer=lab/model", TEXT)
    (snapshot / "config.json").unlink()
    lacks("config.json", *convert)


def test_every_program_takes_a_name_and_leaves_the_cache_alone(small, export, tmp_path):
    cache, text = tmp_path / "cache", small.tokens.with_suffix(".jsonl")
    put_in_cache(cache, "lab/model", export)
    before, results = folder_bytes(cache), []
    for model, out in (("lab/model", tmp_path / "by_name"), (export, tmp_path / "by_path")):
        commands = [
            ["lm-tokenize", "--tokenizer", model, "--output", out, text],
            ["lm-shard", "--tokenizer", model, "--output", out / "data/train.h5", out / "train.bin"],
            ["lm-convert", model, out / "export", "--tokenizer_path", model],
            ["lm-eval", "--checkpoint", model, "--tokenizer_path", model, "--data_path", text, "--max_length", 32],
            ["lm-eval", "generate", "--checkpoint", model, "--prompt", "the", "--max_new_tokens", 4],
        ]
        printed = [run(*words, env=only(HF_HUB_CACHE=cache)).stdout for words in commands]
        results.append(
            [*printed[3:], (out / "train.bin").read_bytes(), (out / "export/model.safetensors").read_bytes()]
        )
    assert results[0] == results[1] and folder_bytes(cache) == before


def test_a_run_resumes_after_the_ref_has_moved_and_without_the_cache(small, export, kinds, tmp_path):
    cache, save_dir = tmp_path / "cache", tmp_path / "run"
    put_in_cache(cache, "lab/model", export)
    names = dict.fromkeys(["init_from", "model_config", "tokenizer_path"], "lab/model") | {
        "env": only(HF_HUB_CACHE=cache)
    }
    small.train(tmp_path / "straight", init_from=export)
    small.train(save_dir, status=75, stop_after=4, **names)
    (kinds["t5"] / "config.json").write_text(json.dumps(json.loads(small.config.read_text()) | {"hidden_size": 80}))
    put_in_cache(cache, "lab/model", kinds["t5"], "b" * 40)
    small.train(save_dir, status=75, stop_after=8, **names)
    shutil.rmtree(cache)
    small.refuse(save_dir, ["hf download lab/other"], **names | {"tokenizer_path": "lab/other"})
    small.refuse(save_dir, ["began from --init_from lab/model"], **names | {"init_from": "lab/other"})
    small.train(save_dir, **names)
    assert metrics(save_dir) == metrics(tmp_path / "straight") and not cache.exists()


def test_reloras_flags_on_two_ranks(small, export, tmp_path):
    put_in_cache(tmp_path, "lab/model", export, ref="step3")
    options = {"model_config": None, "num_training_steps": 3, "ranks": 2, "env": only(HF_HUB_CACHE=tmp_path)}
    small.train(tmp_path / "named", model_name_or_path="lab/model", model_revision="step3", **options)
    small.train(tmp_path / "plain", init_from=export, **options)
    assert metrics(tmp_path / "named") == metrics(tmp_path / "plain")


@pytest.mark.parametrize("option", ["model_config", "init_from"])
def test_a_sweep_of_a_recipe_with_a_name_finds_its_runs_without_the_cache(option, small, export, tmp_path):
    cache, recipe, runs = tmp_path / "cache", tmp_path / "mine.json", tmp_path / "runs"
    put_in_cache(cache, "lab/model", export)
    options = {option: "lab/model", "total_batch_size": 4, "num_training_steps": 2, "max_length": 16}
    recipe.write_text(json.dumps({"options": options | {"warmup_steps": 1, "threads": 1}}))
    words = ["--recipes", recipe, "--lrs", "1e-3", "--runs", runs, "--data_path", small.dataset]
    words += ["--val_data_path", small.validation, "--results", tmp_path / "results"]
    run("lm-sweep", *words, env=only(HF_HUB_CACHE=cache))
    shutil.rmtree(cache)
    run("lm-sweep", *words, env=only(HF_HUB_CACHE=cache))
    (settings,) = runs.glob("*/settings.json")
    assert json.loads(settings.read_text())["options"][option] == "lab/model" and (settings.parent / "model_2").is_dir()


def test_a_models_older_tokenizer_files_reach_the_export_if_they_can_be_read(export, tmp_path):
    model = shutil.copytree(export, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    (model / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    (model / "vocab.json").write_text(json.dumps({text: i for text, i in BYTES["vocab"].items() if i < 256}))
    assert "without its tokenizer" in run("lm-convert", model, tmp_path / "bare").stderr
    (model / "merges.txt").write_text("#version: 0.2\n")
    run("lm-convert", model, tmp_path / "whole")
    assert encode(tmp_path / "whole", {}) == encode(model, {})
