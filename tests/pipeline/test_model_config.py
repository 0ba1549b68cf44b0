"""A key of config.json is honoured, harmless or refused: in a --model_config, in a folder, and at a resume."""

import json
import shutil

import pytest
from support.layered_models import random_tensors, save_model
from support.programs import ROOT, refused, run
from support.small_run import CONFIG

# The keys that published configs have beside their sizes.
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu", "use_cache": True}
LLAMA |= {"torch_dtype": "bfloat16", "transformers_version": "4.40.1", "_name_or_path": "a/b", "pretraining_tp": 1}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PUBLISHED = {
    "galore": LLAMA | {"architectures": ["LLaMAForCausalLM"], "max_sequence_length": 1024, "pad_token_id": -1},
    "llama3": LLAMA | {"mlp_bias": False, "rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 8192}},
    "smollm2": LLAMA | {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"a": {}}},
    "mistral": LLAMA | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 4096},
    "qwen2": LLAMA
    | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "use_mrope": False, "use_sliding_window": False}
    | {"sliding_window": 32768, "max_window_layers": 21, "layer_types": ["full_attention"] * 2},
    "qwen3": LLAMA
    | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "attention_bias": False, "head_dim": 128}
    | {"max_window_layers": 28, "rope_scaling": None, "sliding_window": None, "use_sliding_window": False},
    "olmo2": LLAMA
    | {"architectures": ["Olmo2ForCausalLM"], "model_type": "olmo2", "attention_bias": False, "rope_scaling": None},
    "smollm3": LLAMA
    | {"architectures": ["SmolLM3ForCausalLM"], "model_type": "smollm3", "attention_bias": False, "mlp_bias": False}
    | {"no_rope_layer_interval": 4, "no_rope_layers": [1, 0], "layer_types": ["full_attention"] * 2}
    | {"max_window_layers": 28, "rope_scaling": None, "sliding_window": None, "use_sliding_window": False},
    "argonne": {"model_type": "argonne2", "architectures": ["ArgonneModel"], "n_embd": 40, "n_layer": 2, "n_head": 4}
    | {"auto_map": {"AutoConfig": "model.ArgonneConfig"}, "hidden_dropout": 0.0, "use_flash_attention": True}
    | {"block_size": 4096, "max_position_embeddings": 4096, "use_gradient_checkpointing": False},
    "converted": LLAMA | {"model_max_length": 4096, "use_flash_attn": True, "resid_pdrop": 0.0, "max_new_tokens": 9},
    "every default": LLAMA | {"is_decoder": False, "pruned_heads": {}, "id2label": {"0": "LABEL_0"}, "top_k": 50},
}

# transformers would compute another function.
REFUSED_ANYWHERE = [
    ({"is_causal": False}, "is_causal"),
    ({"is_causal": None}, "is_causal"),
    ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
    ({"architectures": ["MistralForCausalLM"]}, "model_type"),
    ({"auto_map": {"AutoModelForCausalLM": "modeling_mine.MineForCausalLM"}}, "auto_map"),
    ({"attention_chunk_size": 4}, "attention_chunk_size"),
    ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
    ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
    ({"rope_type": "linear", "factor": 2}, "outside rope_parameters"),
    ({"rope_parameters": {"rms_norm_eps": 0.1}}, "rope_parameters.rms_norm_eps"),
    ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "rope_parameters.full_attention"),
    ({"rope_parameters": {"rope_theta": 9}, "rope_scaling": {"type": "linear", "factor": 2}}, "rope_theta"),
    ({"rope_scaling": {"type": "yarn", "factor": 2}, "beta_fast": 8}, "beta_fast: is outside rope_parameters"),
]
# transformers ignores these, so a folder loads. Whoever trains a new model with them expects something else.
REFUSED_FOR_TRAINING = [
    ({"use_qk_norm": True, "n_kv_heads": 1, "rope_base": 5e5}, "use_qk_norm, n_kv_heads, rope_base"),
    ({"rope_parameters": {"base": 5e5}}, "rope_parameters.base"),
    ({"rope_scaling": {"type": "linear", "factor": 2, "low_freq_factor": 1}}, "rope_scaling.low_freq_factor"),
    ({"attention": {"qk_norm": True}}, "attention"),
    ({"rope_interleaved": True}, "rope_interleaved"),
    ({"hidden_dropout": 0.1}, "hidden_dropout"),
    ({"z_loss_weight": 1e-4}, "--z_loss"),
    ({"resid_pdrop": 0.1}, "resid_pdrop"),
    ({"n_layer": 3}, "num_hidden_layers"),
    ({"use_sliding_window": True}, "use_sliding_window"),
    ({"model_type": "mistral", "mlp_bias": True}, "mlp_bias"),
    ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
    ({"rope_scaling": {"type": "yarn", "factor": 2, "attn_factor": 1.1}}, "rope_scaling.attn_factor"),
    ({"model_type": "llama", "architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
]


def config_file(folder, keys):
    (folder / "model.json").write_text(json.dumps(CONFIG | keys))
    return folder / "model.json"


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_trains(name, small, tmp_path):
    small.train(tmp_path / "run", model_config=config_file(tmp_path, PUBLISHED[name]), stop_after=1, status=75)


@pytest.mark.parametrize(("keys", "saying"), REFUSED_ANYWHERE + REFUSED_FOR_TRAINING)
def test_a_key_that_would_be_ignored_is_refused(keys, saying, small, tmp_path):
    path = config_file(tmp_path, keys)
    small.refuse(tmp_path / "run", [path, saying], model_config=path)
    folder = save_model(tmp_path / "folder", random_tensors(None), **keys)
    if (keys, saying) in REFUSED_ANYWHERE:
        refused("lm-convert", folder, tmp_path / "export", saying=[folder / "config.json", saying])
    else:
        run("lm-convert", folder, tmp_path / "export")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [("qwen3", "mlp_bias", True), ("qwen3", "qk_norm", False), ("olmo2", "use_sliding_window", True)],
)
def test_a_switch_that_the_family_lacks_is_refused(family, key, value, small, tmp_path):
    path = config_file(tmp_path, {"model_type": family, key: value})
    small.refuse(tmp_path / "run", [path, key, family], model_config=path)


def test_only_a_run_of_the_first_release_resumes_with_an_unknown_key(small, tmp_path):
    samples = ROOT / "tests/samples"
    old = shutil.copytree(samples / "run-v1", tmp_path / "old")
    path = tmp_path / "old.json"
    path.write_text(json.dumps(json.loads((old / "model_2/config.json").read_text()) | {"use_qk_norm": True}))
    command = ["--config", old / "settings.json", "--save_dir", old, "--data_path", samples / "dataset-v1/train.h5"]
    for more, status in ((["--stop_after", 3], 75), ([], 0)):
        log = run("lm-train", *command, "--model_config", path, *more, status=status).stderr
        assert "resuming from" in log and "use_qk_norm" in log

    small.train(tmp_path / "new", stop_after=1, status=75)
    small.refuse(tmp_path / "new", ["use_qk_norm"], model_config=config_file(tmp_path, {"use_qk_norm": True}))


def test_an_export_is_replaced_only_while_its_config_is_untouched(tmp_path):
    source, export = save_model(tmp_path / "source", random_tensors(None)), tmp_path / "export"
    run("lm-convert", source, export)
    config = json.loads((export / "config.json").read_text())
    first_release = {key: value for key, value in config.items() if not key.startswith("lmsuite_")}
    for same in (dict(sorted(config.items())), first_release):
        (export / "config.json").write_text(json.dumps(same))
        run("lm-convert", source, export)
    for other in (config | {"max_position_embeddings": 99}, first_release | {"use_cache": True}):
        (export / "config.json").write_text(json.dumps(other))
        refused("lm-convert", source, export, saying=[export / "config.json", "another folder"])
