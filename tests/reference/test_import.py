"""Each family that transformers saves is the same function here, and its export is again, in transformers 4 and 5."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import load_exports
from support.programs import FULL, ROOT, full_only, refused, run
from support.published import hub_model
from support.samples import bare_sample
from support.tensor_files import assert_same_tensors, read_header, write_tensors
from support.torch_llama import logits_and_loss, random_model, relative_error
from transformers import AutoConfig, AutoModelForCausalLM

LOGIT_TOLERANCE = 1e-4  # absolute, for every logit
GRADIENT_TOLERANCE = 1e-4  # relative, in each tensor's norm
LENGTH = 48
IDS = np.random.default_rng(0).integers(300, size=LENGTH + 1).tolist()

SIZES = {"vocab_size": 301, "hidden_size": 36, "intermediate_size": 75, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
# Of these 8 pairs, 2 are fast, 1 is blended and 5 are slow.
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 64
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 512}
MODELS = {
    "llama3": ("llama", {"head_dim": 16, "rope_parameters": LLAMA3, "eos_token_id": [2, 7, 5], "vocab_size": 8000}),
    "base_500k": ("llama", {"rope_parameters": {"rope_theta": 5e5}, "num_key_value_heads": 6}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 8}),
    "mistral_window": ("mistral", {"sliding_window": LENGTH}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "sliding_window": 4, "use_sliding_window": False}),
    "qwen2_window": ("qwen2", {"sliding_window": LENGTH, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": YARN, "max_position_embeddings": 2048}),
    "olmo2": ("olmo2", {"head_dim": 8, "pad_token_id": None}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], "pad_token_id": None}),
}
TOKENIZERS = {"t5": ("llama", 32100, "float16"), "mistral_v1": ("mistral", 32000, "bfloat16")}
TOKENIZERS |= {"qwen2": ("qwen2", 151936, "bfloat16")} if FULL else {}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """name: (model, its folder), in parts."""
    models = {
        name: (random_model(family, **SIZES | keys), tmp_path_factory.mktemp(name) / "model")
        for name, (family, keys) in MODELS.items()
    }
    for model, folder in models.values():
        model.save_pretrained(folder, max_shard_size="60KB")
        assert (folder / "model.safetensors.index.json").exists()
    return models


def first_step(folder, scratch):
    batch = ["--data_path", bare_sample(scratch / "ids.bin", IDS).path, "--layout", "stream", "--max_length", LENGTH]
    run("dump_step", "--checkpoint", folder, *batch, "--output", scratch / "step.safetensors")
    return load_file(scratch / "step.safetensors")


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(name, saved, tmp_path):
    model, folder = saved[name]
    ours = first_step(folder, tmp_path)
    logits, loss = logits_and_loss(model, [IDS])
    loss.backward()
    assert ours.keys() == {"logits", "loss", *dict(model.named_parameters())}
    assert np.abs(ours["logits"] - logits.detach().numpy()).max() <= LOGIT_TOLERANCE
    for key, parameter in model.named_parameters():
        assert relative_error(ours[key], parameter.grad.numpy()) <= GRADIENT_TOLERANCE, key


@pytest.mark.parametrize("name", ["llama3", "base_500k", "linear"])
def test_both_rope_spellings_are_one_model_and_a_conflict_is_refused(name, saved, tmp_path):
    folder = shutil.copytree(saved[name][1], tmp_path / "model")
    newer = json.loads((folder / "config.json").read_text())
    scaling = dict(newer["rope_parameters"])
    plain = {key: value for key, value in newer.items() if key != "rope_parameters"}
    older = plain | {
        "rope_theta": scaling.pop("rope_theta"),
        "rope_scaling": {"type": scaling.pop("rope_type")} | scaling,
    }
    logits = []
    for config in (newer, older, plain):
        (folder / "config.json").write_text(json.dumps(config))
        logits.append(first_step(folder, tmp_path)["logits"])
    assert np.array_equal(logits[0], logits[1])
    assert np.abs(logits[0] - logits[2]).max() > 1000 * LOGIT_TOLERANCE, "a reader that fell back would pass"
    (folder / "config.json").write_text(json.dumps(newer | {"rope_theta": 123}))
    refused("lm-convert", folder, tmp_path / "export", saying=["rope_theta", "disagree"])


def load_in_version_4(folders):
    environment = os.environ | {"LMSUITE_PYTHON": sys.executable}
    install = subprocess.run([ROOT / "scripts/transformers-4.sh"], capture_output=True, text=True, env=environment)
    if install.returncode != 0:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs transformers 4: {install.stderr}")
    command = [sys.executable, "-P", load_exports.__file__, json.dumps(IDS[:-1]), *folders]
    result = subprocess.run(
        command, capture_output=True, text=True, env=environment | {"PYTHONPATH": install.stdout[:-1]}
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def load_in(version, folders):
    found = load_in_version_4(folders) if version == 4 else load_exports.load_all(folders, IDS[:-1])
    assert found["version"].startswith(f"{version}.")
    assert {folder: found[str(folder)]["problems"] for folder in folders} == {folder: [] for folder in folders}
    return {folder: found[str(folder)] | {"logits": np.load(f"{folder}.npy")} for folder in folders}


@pytest.fixture(scope="module")
def exports(saved, shared, tmp_path_factory):
    """name: folder. Beside the families, models with real tokenizers, a chat template and GaLore's pad id of -1."""
    root = tmp_path_factory.mktemp("exports")
    for name, (_, folder) in saved.items():
        run("lm-convert", folder, root / name, "--max_shard_size", "1M")
    assert (root / "llama3" / "model.safetensors.index.json").exists()
    small = {"hidden_size": 12, "tie_word_embeddings": True}
    for name, (family, size, dtype) in TOKENIZERS.items():
        source = shutil.copytree(shared / "tokenizers" / name, root / f"{name}_source", copy_function=shutil.copyfile)
        source.chmod(0o755)
        random_model(family, **SIZES | small | {"vocab_size": size}).save_pretrained(source)
        config = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(config | {"pad_token_id": -1}))
        (source / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
        run("lm-convert", source, root / f"{name}_tokenizer", "--dtype", dtype)
    return {name: root / name for name in [*saved, *(f"{name}_tokenizer" for name in TOKENIZERS)]}


@pytest.mark.parametrize("version", [4, 5])
def test_an_export_is_the_same_model_without_a_warning(version, exports, saved):
    loaded = load_in(version, list(exports.values()))
    for name, (model, folder) in saved.items():
        found = loaded[exports[name]]
        assert (found["class"], found["eos"]) == (type(model).__name__, model.config.eos_token_id), name
        with torch.no_grad():
            assert np.abs(found["logits"] - logits_and_loss(model, [IDS])[0].numpy()).max() <= LOGIT_TOLERANCE, name
        assert_same_tensors(exports[name], folder)
        assert found["window"] == getattr(model.config, "sliding_window", None), name
    for name, (_, _, dtype) in TOKENIZERS.items():
        found = loaded[exports[f"{name}_tokenizer"]]
        assert found["dtype"] == f"torch.{dtype}"
        wanted = load_exports.tokenizer_facts(exports["qwen2"].with_name(f"{name}_source"))
        if name == "t5":
            assert wanted["ids"].pop() == wanted["eos"]  # an export appends nothing to a prompt
        assert found["tokenizer"] == wanted


@pytest.mark.parametrize("file", ["pytorch_model-00001-of-00001.bin", "FILE.pt"])
def test_the_advice_for_a_pickle_works(file, saved, tmp_path, monkeypatch):
    model, folder = saved["qwen2"]
    shutil.copy(folder / "config.json", tmp_path)
    torch.save(
        model.state_dict() if file.endswith("bin") else {"model_state_dict": model.state_dict()}, tmp_path / file
    )
    line = refused("lm-convert", tmp_path, tmp_path / "export", saying=[file, "pickled"])
    _, _, program = shlex.split(line[line.index("python -c") :])
    monkeypatch.chdir(tmp_path)
    exec(program, {})
    run("lm-convert", tmp_path, tmp_path / "export")
    assert_same_tensors(tmp_path / "export", folder)


# A child's peak starts at its parent's, so the parent must be small.
MEASURING = """import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(1024 * usage.ru_maxrss)
sys.exit(status != 0)"""


def convert_within_memory(source, export, *options):
    """Twice the largest tensor as the export stores it, plus 100 MB."""
    peak = int(run("lm-convert", source, export, *options, prefix=[sys.executable, "-S", "-c", MEASURING]).stdout)
    entries = [entry for path in export.glob("*.safetensors") for entry in read_header(path)[0].values()]
    sizes = [entry["data_offsets"][1] - entry["data_offsets"][0] for entry in entries]
    limit = 2 * max(sizes) + 100e6
    print(f"peak {peak / 1e6:.0f} MB, limit {limit / 1e6:.0f} MB, weights {sum(sizes) / 1e6:.0f} MB")
    assert max(sizes) < peak <= limit
    return limit, sum(sizes)


def test_memory_with_a_large_tokenizer_and_a_head_stored_twice(shared, tmp_path):
    sizes = {"vocab_size": 151936, "hidden_size": 192, "intermediate_size": 32768, "num_hidden_layers": 3}
    config = AutoConfig.for_model("qwen2", **SIZES | sizes, tie_word_embeddings=True)
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    config.save_pretrained(tmp_path)
    shutil.copyfile(shared / "tokenizers/qwen2/tokenizer.json", tmp_path / "tokenizer.json")
    write_tensors(
        tmp_path / "model.safetensors", {n: ("BF16", list(t.shape), 2 * t.numel()) for n, t in tensors.items()}
    )
    limit, weights = convert_within_memory(tmp_path, tmp_path / "export", "--dtype", "bfloat16")
    assert 2 * weights > limit, "the model in fp32 must not fit"
    shutil.rmtree(tmp_path / "export")


def test_smollm2_comes_back_bit_for_bit_within_the_memory_limit(tmp_path):
    source, export = hub_model(), tmp_path / "export"
    limit, weights = convert_within_memory(source, export, "--dtype", "bfloat16", "--max_shard_size", "100M")
    assert weights > limit
    assert_same_tensors(export, source)
    expected = load_exports.tokenizer_facts(source)
    assert expected["chat"] and load_exports.tokenizer_facts(export) == expected
    for version in (4, 5) if FULL else ():
        assert load_in(version, [export])[export]["tokenizer"] == expected
    shutil.rmtree(export)


@full_only
def test_smollm2_outlasts_a_checkpoint(tmp_path):
    """The warm-up gives update 1 a rate of 0."""
    source, data = hub_model(), bare_sample(tmp_path / "ids.bin", IDS).path
    options = ["--max_length", 8, "--batch_size", 1, "--total_batch_size", 1, "--num_training_steps", 2]
    options += ["--warmup_steps", 1, "--stop_after", 1, "--optimizer", "sgd"]
    run("lm-train", "--init_from", source, "--data_path", data, "--save_dir", tmp_path / "run", *options, status=75)
    convert_within_memory(tmp_path / "run", tmp_path / "export", "--dtype", "bfloat16")
    assert_same_tensors(tmp_path / "export", source)
    assert load_exports.tokenizer_facts(tmp_path / "export") == load_exports.tokenizer_facts(source)
    shutil.rmtree(tmp_path)
