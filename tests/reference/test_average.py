"""lm-convert --average exports the mean of the weights that each checkpoint's own export has."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_tensors
from support.load_exports import use_and_listen
from support.programs import refused, run
from support.results import checkpoint_weights
from support.small_run import CONFIG, folder_bytes, metrics
from support.small_tokenizers import save_tokenizer
from transformers import AutoModelForCausalLM

STEPS = (2, 4, 6)
RUNS = {
    "dense": {"dtype": "bfloat16"},
    "lora": {"peft_model": "lora", "rank": 4, "lora_alpha": 8, "lr": 0.05},
    "free": {"optimizer": "schedule_free_adamw"},
}
HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def trained(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("average")
    for name, options in RUNS.items():
        scored = {"val_data_path": small.validation, "eval_every": 4, "eval_max_tokens": 50}
        small.train(folder / name, num_training_steps=6, save_every=2, **scored, **options)
    run("lm-convert", folder / "dense", folder / "export")
    return folder


def checkpoints(save_dir):
    return [save_dir / f"model_{step}" for step in STEPS]


def mean_of(models):
    return {name: sum(model[name].astype(np.float64) for model in models) / len(models) for name in models[0]}


def with_head(export, folder, values):
    """A copy of an export whose head begins with these values."""
    shutil.copytree(export, folder)
    tensors = load_file(folder / "model.safetensors")
    tensors[HEAD].flat[: len(values)] = values
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["dense", "free"])
def test_the_mean_is_numpys_and_loads_in_transformers(trained, tmp_path, name):
    run("lm-convert", "--average", *checkpoints(trained / name), tmp_path / "mean")
    expected = mean_of([checkpoint_weights(trained / name, step) for step in STEPS])
    assert use_and_listen(tmp_path / "mean", [1, 2, 3, 4])["problems"] == []
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "mean").state_dict()
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        np.testing.assert_array_equal(tensor.numpy(), expected[key].astype(np.float32))


def test_layers_are_merged_before_the_mean(trained, tmp_path):
    inputs = [*checkpoints(trained / "lora"), trained / "dense", trained / "export"]
    for index, path in enumerate(inputs):
        run("lm-convert", path, tmp_path / str(index))
    expected = mean_of([load_file(tmp_path / str(index) / "model.safetensors") for index in range(len(inputs))])
    run("lm-convert", "--average", *inputs, tmp_path / "mean", "--dtype", "float16")
    found = load_file(tmp_path / "mean" / "model.safetensors")
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        np.testing.assert_array_equal(tensor, expected[key].astype(np.float16))


@pytest.mark.parametrize(("dtype", "spacing"), [("bfloat16", 2**-7), ("float16", 2**-10)])
def test_the_mean_is_rounded_once(trained, tmp_path, dtype, spacing):
    """The first two means lie beside a tie that fp32 would round them to. An fp32 sum would lose the third."""
    low, high, last_bit = 1 + spacing / 2, 1 + 3 * spacing / 2, 2**-23
    heads = [(low, -high, 2**30), (low, -high, 3), (low + last_bit, last_bit - high, -(2**30))]
    inputs = [with_head(trained / "export", tmp_path / str(index), head) for index, head in enumerate(heads)]
    run("lm-convert", "--dtype", dtype, "--average", "0", "1", inputs[2], "mean", cwd=tmp_path)
    head = load_tensors(tmp_path / "mean" / "model.safetensors")[HEAD]
    assert head.dtype == getattr(torch, dtype) and head[0, :3].tolist() == [1 + spacing, -1 - spacing, 1]


def test_the_card_lists_the_inputs_and_an_earlier_export_is_replaced(trained, tmp_path):
    output = shutil.copytree(trained / "export", tmp_path / "mean")
    inputs = [trained / "lora" / "model_2", trained / "lora" / "model_4", trained / "dense"]
    assert "counts each time" in run("lm-convert", "--average", *inputs, inputs[0], output).stderr
    card = (output / "README.md").read_text()
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in card.splitlines() if "/model_" in line]
    assert [row[0] for row in rows] == ["lora/model_2", "lora/model_4", "dense/model_6", "lora/model_2"]
    step, score = (line for line in metrics(trained / "lora") if line["update_step"] == 4)
    assert rows[1][2:] == ["lora", "4", str(step["tokens_seen"]), f"{score['eval_perplexity']:.6g}"]
    assert rows[0][-1] == "" and len({row[1] for row in rows}) == 3
    assert "mean of these 4" in card and str(trained) not in card


def test_a_forgotten_output_overwrites_nothing(trained, tmp_path):
    other = shutil.copytree(trained / "export", tmp_path / "other")
    before = folder_bytes(trained), folder_bytes(other)
    first, second, third = checkpoints(trained / "dense")
    for operands in ([first, second, third], [first, second, trained / "lora"], [first, trained / "export", other]):
        refused("lm-convert", "--average", *operands, saying=[operands[-1], "OUTPUT_DIR"])
    for operands in ([], [first, second], [*[first] * 257, tmp_path / "mean"]):
        refused("lm-convert", "--average", *operands, saying=["2 to 256", "OUTPUT_DIR"])
    refused("lm-convert", first, second, tmp_path / "mean", saying=["--average"])
    assert (folder_bytes(trained), folder_bytes(other)) == before


def test_inputs_that_do_not_fit_are_refused(small, trained, tmp_path):
    (tmp_path / "rope.json").write_text(json.dumps(CONFIG | {"rope_theta": 500}))
    small.train(tmp_path / "rope", num_training_steps=1, model_config=tmp_path / "rope.json")
    retokenized = save_tokenizer(shutil.copytree(trained / "export", tmp_path / "t5"), "t5")
    diverged = with_head(trained / "export", tmp_path / "diverged", [0, np.nan])
    bare = shutil.copytree(trained / "export", tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    for other, cause in ((tmp_path / "rope", "rope_theta"), (retokenized, "tokenizer"), (diverged, HEAD)):
        refused("lm-convert", "--average", bare, trained / "dense", other, tmp_path / "mean", saying=[other, cause])
    assert not list(tmp_path.glob("mean*"))
    run("lm-convert", "--average", bare, trained / "dense", tmp_path / "mean")
    assert (tmp_path / "mean" / "tokenizer.json").read_bytes() == (trained / "export" / "tokenizer.json").read_bytes()
