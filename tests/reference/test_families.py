"""Qwen3, OLMo 2, SmolLM3, YaRN and swish compute transformers' function in training, scoring and generation."""

import json
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support.programs import FULL, run
from support.results import evaluate
from support.samples import bare_sample
from support.tensor_files import assert_same_tensors
from support.torch_llama import logits_and_loss, mean_loss, random_model, relative_error
from transformers import AutoConfig, AutoModelForCausalLM

LOGIT_TOLERANCE = 1e-4  # absolute, for every logit
GRADIENT_TOLERANCE = 1e-4  # relative, in each tensor's norm
LOSS_TOLERANCE = 1e-5
LENGTH = 40
IDS = np.random.default_rng(0).integers(300, size=2 * LENGTH + 1).tolist()
SEQUENCES = [IDS[: LENGTH + 1], IDS[LENGTH:]]

# transformers would give a pad token's embedding no gradient, and would stop generating at an end token.
BASE = {"vocab_size": 301, "num_hidden_layers": 2, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
BASE |= {"tie_word_embeddings": False}
SIZE_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")


def sizes(*values):
    return dict(zip(SIZE_KEYS, values, strict=True))


def yarn(**keys):
    """Of 8 pairs, the first 2 are fast and the last 2 are slow."""
    scaling = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 512}
    return {"rope_parameters": scaling | keys, "max_position_embeddings": 2048}


SHAPES = {
    "plain": sizes(32, 64, 4, 4, 8),
    "grouped_wide_heads_tied": sizes(36, 75, 6, 2, 16) | {"tie_word_embeddings": True},
    "odd_widths_and_biases": sizes(37, 51, 3, 1, 10) | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.05},
    "yarn_and_swish": sizes(48, 50, 4, 2, 16) | yarn() | {"hidden_act": "swish"},
    "heads_of_128": sizes(64, 96, 2, 1, 128),
    "five_layers": sizes(24, 40, 2, 2, 12) | {"num_hidden_layers": 5, "no_rope_layers": None},
}
FAMILIES = {"qwen3": {}, "olmo2": {}, "smollm3": {"no_rope_layers": [0, 1]}}
YARNS = {
    "defaults": yarn(),
    "betas": yarn(beta_fast=8, beta_slow=2.5),
    "betas_of_0": yarn(beta_fast=0, beta_slow=0, attention_factor=None),
    "not_truncated": yarn(truncate=False),
    "truncate_null": yarn(truncate=None),
    "no_blend": yarn(beta_fast=4, beta_slow=4, truncate=False),
    "clamped_bounds": yarn(original_max_position_embeddings=100, beta_slow=1e-6),
    "attention_factor": yarn(attention_factor=0.8, mscale=2.0, mscale_all_dim=1.0),
    "mscales": yarn(mscale=2.0, mscale_all_dim=0.5),
    "one_mscale": yarn(mscale=2.0),
    "factor_from_lengths": yarn(factor=None, original_max_position_embeddings=300),
}
MODELS = {
    f"{family}-{shape}": (family, FAMILIES[family] | SHAPES[shape])
    for family, shape in product(FAMILIES, SHAPES if FULL else list(SHAPES)[1:4])
}
MODELS |= {f"{family}-yarn": (family, SHAPES["yarn_and_swish"]) for family in ("llama", "mistral", "qwen2")}
MODELS["mistral-odd_widths"] = ("mistral", sizes(37, 51, 3, 1, 12))
YARN_MODELS = {f"yarn-{name}": ("llama", sizes(32, 40, 2, 1, 16) | keys) for name, keys in YARNS.items()}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return bare_sample(tmp_path_factory.mktemp("data") / "ids.bin", IDS).path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a model by its name, with the folder to which transformers saved it."""

    @cache
    def model_and_folder(name):
        family, keys = (MODELS | YARN_MODELS)[name]
        model, folder = random_model(family, **BASE | keys), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        return model, folder

    return model_and_folder


@pytest.mark.quick
@pytest.mark.parametrize("name", MODELS | YARN_MODELS)
def test_logits_and_gradients(name, saved, data, tmp_path):
    model, folder = saved(name)
    batch = ["--data_path", data, "--layout", "stream", "--max_length", LENGTH, "--rows", 2]
    run("dump_step", "--checkpoint", folder, *batch, "--output", tmp_path / "step.safetensors")
    ours = load_file(tmp_path / "step.safetensors")
    logits, loss = logits_and_loss(model, SEQUENCES)
    loss.backward()
    gradients = {key: parameter.grad.numpy() for key, parameter in model.named_parameters()}
    assert ours.keys() == {"logits", "loss", *gradients}
    assert np.abs(ours["logits"] - logits.detach().numpy()).max() <= LOGIT_TOLERANCE
    for layer, has_rope in enumerate(getattr(model.config, "no_rope_layers", None) or []):
        # Without RoPE, the softmax cancels a bias in the keys, so its exact gradient is 0.
        key = f"model.layers.{layer}.self_attn.k_proj.bias"
        if not has_rope and gradients.pop(key, None) is not None:
            scale = np.linalg.norm(gradients[key.replace("k_proj", "q_proj")])
            assert np.linalg.norm(ours[key]) <= GRADIENT_TOLERANCE * scale
    for key, gradient in gradients.items():
        assert relative_error(ours[key], gradient) <= GRADIENT_TOLERANCE, key


@pytest.mark.quick
@pytest.mark.parametrize("name", MODELS)
def test_the_score_and_the_text_from_the_kv_cache(name, saved, data):
    model, folder = saved(name)
    score = evaluate(folder, data, "stream", LENGTH, 2 * LENGTH)
    assert score["loss"] == pytest.approx(mean_loss(model, SEQUENCES), abs=LOSS_TOLERANCE)
    for prompt in (IDS[:3], IDS[:30]):  # A prompt of up to 24 tokens takes other kernels than a longer one.
        options = ["--prompt_ids", prompt, "--max_new_tokens", 20, "--json"]
        ids = json.loads(run("lm-eval", "generate", "--checkpoint", folder, *options).stdout)["ids"]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + ids[:-1]])).logits[0, len(prompt) - 1 :]
        assert len(ids) == 20 and ids == logits.argmax(-1).tolist()


def train_and_export(folder, data, *start):
    """The warm-up gives the one step a learning rate of 0, so the export has the first weights."""
    options = ["--data_path", data, "--layout", "stream", "--max_length", LENGTH, "--total_batch_size", 1]
    options += ["--num_training_steps", 2, "--warmup_steps", 1, "--stop_after", 1, "--threads", 1]
    run("lm-train", *start, *options, "--save_dir", folder / "run", status=75)
    run("lm-convert", folder / "run", folder / "export")
    model, problems = AutoModelForCausalLM.from_pretrained(folder / "export", output_loading_info=True)
    assert not any(problems.values())
    return model


@torch.no_grad()
def assert_same_function(found, expected):
    assert type(found) is type(expected)
    assert torch.equal(logits_and_loss(found, SEQUENCES)[0], logits_and_loss(expected, SEQUENCES)[0])


@pytest.mark.parametrize("name", MODELS | YARN_MODELS)
def test_a_model_comes_back_through_a_checkpoint_and_its_export(name, saved, data, tmp_path):
    model, folder = saved(name)
    assert_same_function(train_and_export(tmp_path, data, "--init_from", folder), model)
    assert_same_tensors(tmp_path / "export", folder)
    article = "An" if name.startswith("olmo2") else "A"
    title = f"# {article} {type(model).__name__} of {model.num_parameters()} parameters"
    assert title in (tmp_path / "export/README.md").read_text().splitlines()


SPARSE = {"vocab_size": 301, "hidden_size": 64, "intermediate_size": 20, "num_hidden_layers": 4, "pad_token_id": None}
SPARSE |= {"num_attention_heads": 8, "initializer_range": 0.3}
WINDOW = {"use_sliding_window": True, "sliding_window": LENGTH}
SPARSE_CONFIGS = {
    "qwen3": {"model_type": "qwen3", "num_attention_heads": 64, "num_hidden_layers": 1},
    "qwen3_window": {"model_type": "qwen3", "num_key_value_heads": None, "max_window_layers": 3} | WINDOW,
    "olmo2": {"model_type": "olmo2"},
    "olmo2_heads_that_do_not_divide": {"model_type": "olmo2", "num_attention_heads": 6},
    "smollm3": {"model_type": "smollm3", "use_sliding_window": True},
    "smollm3_interval": {"model_type": "smollm3", "no_rope_layer_interval": 3, "sliding_window": 4},
    "smollm3_window": {"model_type": "smollm3", "no_rope_layers": [1, 0, 0, 1, 0]} | WINDOW,
    "yarn_from_the_default_length": {"model_type": "smollm3", "rope_scaling": {"type": "yarn", "factor": 2.0}},
    # lm-train raises max_position_embeddings to LENGTH, and YaRN must keep the 12.
    "yarn_from_a_short_length": {"model_type": "llama", "max_position_embeddings": 12}
    | {"rope_scaling": {"type": "yarn", "factor": 8.0}},
    "yarn_factor_from_a_short_length": {"model_type": "llama", "max_position_embeddings": 20}
    | {"rope_scaling": {"type": "yarn", "factor": None, "original_max_position_embeddings": 6}},
}


@pytest.mark.parametrize("name", SPARSE_CONFIGS)
def test_absent_keys_mean_what_they_mean_in_transformers(name, data, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SPARSE | SPARSE_CONFIGS[name]))
    found = train_and_export(tmp_path, data, "--model_config", tmp_path / "config.json")
    config = AutoConfig.from_pretrained(tmp_path)
    expected = AutoModelForCausalLM.from_config(config)
    expected.load_state_dict(found.state_dict())
    assert_same_function(found, expected)
    for key in ("rms_norm_eps", "tie_word_embeddings", "layer_types"):
        assert getattr(found.config, key, None) == getattr(config, key, None), key
    assert found.config.max_position_embeddings == max(config.max_position_embeddings, LENGTH)
    if "window" in name:
        assert found.config.sliding_window == LENGTH and "sliding_attention" in found.config.layer_types
