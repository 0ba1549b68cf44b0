"""What each form of layer starts from: its own draws, or another model of any form."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import draws
from support.layered_models import LAYERS, PROJECTIONS, layer_options, merged, random_tensors, save_model
from support.programs import FULL, refused, run
from support.results import checkpoint_weights, reseal

SEED = 3


def first_weights(small, save_dir, layers, source=None, merges=False):
    """The warm-up gives update 1 a rate of 0."""
    origin = {"model_config": None, "init_from": source} if source else {}
    log = small.train(save_dir, **origin, **layer_options(layers), seed=SEED, stop_after=1, status=75).stderr
    assert ("merged into W" in log) == merges
    assert ("layers (--peft_model " in log) == merges
    return checkpoint_weights(save_dir, 1)


def assert_same(found, expected, tolerance=0):
    assert found.keys() == expected.keys()
    for name in found:
        assert found[name].shape == expected[name].shape, name
        assert np.abs(found[name] - expected[name]).max() <= tolerance, name


def assert_kaiming(weights, name, fan_in):
    key, bound = draws.named_key(SEED, draws.INITIAL_WEIGHTS, name), fan_in**-0.5
    assert np.abs(weights[name] - draws.uniform(key, weights[name].shape, -bound, bound)).max() <= 1e-7, name


@pytest.mark.parametrize("form", ["low-rank", "lora-tanh", "sltrain"])
def test_a_new_model(form, small, tmp_path):
    layers = LAYERS[form]
    weights = first_weights(small, tmp_path, layers)
    assert {name: w.shape for name, w in weights.items()} == {n: t.shape for n, t in random_tensors(layers).items()}
    for name, (outputs, inputs) in PROJECTIONS.items():
        assert_kaiming(weights, f"{name}.lora_A", inputs)
        if form == "low-rank":
            assert_kaiming(weights, f"{name}.lora_B", layers["rank"])
        else:
            assert not weights[f"{name}.lora_B"].any()
        if form == "lora-tanh":
            assert weights[f"{name}.scaling"] == 1 and weights[f"{name}.weight"].std() == pytest.approx(0.08, rel=0.1)
        if form == "sltrain":
            assert_kaiming(weights, f"{name}.sparse_value", inputs)
            support, key = weights[f"{name}.sparse_index"], draws.named_key(SEED, draws.SUPPORT, f"{name}.sparse_index")
            assert np.array_equal(support, draws.support_of_size(key, outputs * inputs, len(support)))


@pytest.mark.parametrize("form", [form for form in LAYERS if form not in ("dense", "golore")])
def test_the_same_form_loads_as_it_is(form, small, tmp_path):
    """From tensors whose config.json does not state their layers, and then from the checkpoint of that run."""
    layers = LAYERS[form]
    tensors = random_tensors(layers)
    assert_same(first_weights(small, tmp_path / "first", layers, save_model(tmp_path / "model", tensors)), tensors)
    assert json.loads((tmp_path / "first/model_1/config.json").read_text())["lmsuite_layers"] == layers
    assert_same(first_weights(small, tmp_path / "second", layers, tmp_path / "first"), tensors)


def test_low_rank_factors_go_into_lora_beside_a_zero_weight(small, tmp_path):
    tensors = random_tensors(LAYERS["low-rank"])
    source = save_model(tmp_path / "model", tensors, LAYERS["low-rank"])
    zeros = {f"{name}.weight": np.zeros(shape) for name, shape in PROJECTIONS.items()}
    assert_same(first_weights(small, tmp_path / "run", LAYERS["lora"], source), tensors | zeros)


OTHER_SCALE, OTHER_RANK = LAYERS["lora"] | {"scale": 2}, LAYERS["lora"] | {"rank": 4}
TARGETS = {"dense": None, "scale": OTHER_SCALE, "rank": OTHER_RANK, "golore": LAYERS["golore"]}
SAMPLED_MERGES = [("dense", "rank"), ("lora", "scale"), ("lora", "rank"), ("low-rank", "scale"), ("golore", "dense")]
SAMPLED_MERGES += [("sltrain-tanh", "dense"), ("sltrain", "golore"), ("lora-tanh", "rank"), ("golore", "golore")]


@pytest.mark.parametrize(("form", "target"), [(f, t) for f in LAYERS for t in TARGETS] if FULL else SAMPLED_MERGES)
def test_any_other_model_is_merged_into_the_weight(form, target, small, tmp_path):
    """GoLore's first update merges its own factors too."""
    tensors, layers = random_tensors(LAYERS[form]), TARGETS[target]
    source = save_model(tmp_path / "model", tensors, LAYERS[form])
    merges = form != "dense" and LAYERS[form] != layers
    weights = first_weights(small, tmp_path / "run", layers, source, merges)
    assert_same(merged(weights, layers), merged(tensors, LAYERS[form]), 1e-6)
    for name, (_, inputs) in PROJECTIONS.items() if target in ("scale", "rank") else []:
        assert_kaiming(weights, f"{name}.lora_A", inputs)
        assert not weights[f"{name}.lora_B"].any()


@pytest.mark.parametrize(
    ("form", "layers", "saying"),
    [
        ("dense", LAYERS["low-rank"], ["dense", "--peft_model lora"]),
        ("dense", LAYERS["sltrain"], ["dense", "--peft_model lora"]),
        ("lora", LAYERS["low-rank"], ["--peft_model lora --rank 6"]),
        ("low-rank", LAYERS["low-rank"] | {"rank": 7}, ["--rank 6"]),
        ("low-rank", LAYERS["low-rank"] | {"scale": 2}, ["--lora_alpha 9"]),
        ("sltrain", LAYERS["sltrain"] | {"sp_ratio": 0.2}, ["--sp_ratio 0.13"]),
        ("sltrain-tanh", LAYERS["sltrain"], ["--train_scaling true"]),
    ],
)
def test_layers_without_a_weight_refuse_another_form(form, layers, saying, small, tmp_path):
    source = save_model(tmp_path / "model", random_tensors(LAYERS[form]), LAYERS[form])
    small.refuse(tmp_path / "run", [source, "no W", *saying], init_from=source, **layer_options(layers))
    assert not (tmp_path / "run").exists()


def test_the_flags_in_a_refusal_fit(small, tmp_path):
    """In fp64, 0.6 / 6 is not 0.1."""
    layers = LAYERS["sltrain"] | {"scale": 0.1}
    tensors, source = random_tensors(layers), tmp_path / "model"
    save_model(source, tensors, layers)
    words = small.refuse(tmp_path / "run", ["; use --"], init_from=source, peft_model="low-rank").split("; use ")[1]
    flags = dict(word.split() for word in words.split("--")[1:])
    small.train(tmp_path / "run", init_from=source, stop_after=1, status=75, **flags)
    assert_same(checkpoint_weights(tmp_path / "run", 1), tensors)


def test_factors_of_no_stated_scale_merge_once_the_remedy_is_followed(small, tmp_path):
    tensors = random_tensors(LAYERS["sltrain"])
    source, export = save_model(tmp_path / "model", tensors), tmp_path / "export"
    refused("lm-eval", "--checkpoint", source, "--data_path", small.tokens, saying=[source, "no scale"])
    line = refused("lm-convert", source, export, saying=[source, "no scale"])
    layers = json.loads(line[line.index("{") :].replace("LORA_ALPHA_OVER_RANK", "1.5"))
    run("lm-convert", save_model(tmp_path / "stated", tensors, layers), export)
    assert_same(load_file(export / "model.safetensors"), merged(tensors, layers), 1e-6)
    assert "lmsuite_layers" not in json.loads((export / "config.json").read_text())


def with_entry(position, value):
    return lambda places: np.concatenate([places[:position], [value(places)], places[position:][1:]])


DAMAGE = {
    "a turned factor": ("lora_B", lambda b: b.T.copy(), ["shape"]),
    "another rank": ("lora_A", lambda a: a[:-1], ["shape"]),
    "no factor": ("lora_B", None, ["no tensor"]),
    "no support": ("sparse_index", None, ["no tensor"]),
    "too few values": ("sparse_value", lambda values: values[:-9], ["381 sparse values"]),
    "too few places": ("sparse_index", lambda places: places[:-1], ["shape"]),
    "places in floats": ("sparse_index", lambda places: places.astype(np.float32), ["F32", "I64"]),
    "a negative place": ("sparse_index", with_entry(0, lambda _: -1), ["entry 0 is -1"]),
    "a place past the end": ("sparse_index", with_entry(-1, lambda _: 3000), ["is 3000", "0 to 2999"]),
    "a place past 32 bits": ("sparse_index", with_entry(-1, lambda places: places[-1] + 2**32), ["0 to 2999"]),
    "a repeated place": ("sparse_index", with_entry(5, lambda places: places[4]), ["entry 5", "distinct"]),
    "unsorted places": ("sparse_index", lambda places: places[::-1].copy(), ["entry 1", "rising"]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_tensor_is_named(damage, small, tmp_path):
    (part, change, saying), layers, module = DAMAGE[damage], LAYERS["sltrain"], "model.layers.1.mlp.up_proj"
    tensors = random_tensors(layers)
    original = tensors.pop(f"{module}.{part}")
    tensors |= {f"{module}.{part}": change(original)} if change else {}
    source, stated = save_model(tmp_path / "model", tensors), save_model(tmp_path / "stated", tensors, layers)
    file = "model.safetensors"
    small.refuse(tmp_path / "output", [source / file, module, *saying], init_from=source, **layer_options(layers))
    refused("lm-convert", stated, tmp_path / "output", saying=[stated / file, f"{module}.{part}"])
    assert not list(tmp_path.glob("output*"))


@pytest.mark.parametrize(
    ("layers", "saying"),
    [
        ({"form": "dora", "rank": 6, "scale": 1}, ["lmsuite_layers.form", "dora"]),
        ({"form": "lora", "scale": 1}, ["lmsuite_layers.rank", "missing"]),
        ({"form": "lora", "rank": 6}, ["lmsuite_layers.scale", "missing"]),
        (LAYERS["lora"] | {"alpha": 9}, ["lmsuite_layers.alpha", "unknown"]),
        (LAYERS["sltrain"] | {"sp_ratio": 1e-4}, ["lmsuite_layers.sp_ratio", "no sparse entry"]),
        ("lora", ["lmsuite_layers", "object"]),
        (LAYERS["low-rank"], ["weight", "no part"]),
    ],
)
def test_wrongly_stated_layers(layers, saying, tmp_path):
    source = save_model(tmp_path / "model", random_tensors(LAYERS["lora"]), layers)
    refused("lm-convert", source, tmp_path / "export", saying=[source, *saying])


def test_a_checkpoint_with_a_dense_config_does_not_lose_its_factors(small, tmp_path):
    first_weights(small, tmp_path / "run", LAYERS["lora"])
    checkpoint = tmp_path / "run" / "model_1"
    shutil.copy(small.config, checkpoint / "config.json")
    reseal(checkpoint)
    refused("lm-convert", checkpoint, tmp_path / "export", saying=["lora_A", "config.json"])
