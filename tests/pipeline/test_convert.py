"""lm-convert both ways: parts, the model card, other trainers' names, and what is refused."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from support.file_faults import with_file_fault
from support.layered_models import LAYERS, merged, random_tensors, save_model
from support.programs import refused, run
from support.results import evaluate, saved_settings
from support.small_run import CONFIG, folder_bytes, metrics
from support.tensor_files import assert_same_tensors, read_header, stored_tensors, write_tensors

INDEX = "model.safetensors.index.json"
TENSORS = random_tensors(None)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def plain(tmp_path):
    return save_model(tmp_path / "plain", TENSORS)


@pytest.fixture
def split(tmp_path):
    """In three parts, with a block's tensors spread over all of them."""
    folder = save_model(tmp_path / "split", TENSORS)
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{i % 3 + 1:05}-of-00003.safetensors" for i, name in enumerate(TENSORS)}
    for part in set(places.values()):
        save_file({name: TENSORS[name] for name in places if places[name] == part}, folder / part)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


@pytest.fixture(scope="module")
def trained(small, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("trained")
    scoring = {"val_data_path": small.validation, "eval_max_tokens": 100, "eval_every": 2}
    small.train(save_dir, num_training_steps=4, save_every=1, recipe="relora", peft_model="lora", rank=3, **scoring)
    return save_dir


def exported(source, *options):
    run("lm-convert", source, source.with_name("export"), *options)
    return source.with_name("export")


def test_stories260k_comes_back_bit_for_bit(shared, tmp_path):
    run("lm-convert", shared / "models/stories260K", tmp_path)
    assert_same_tensors(tmp_path, shared / "models/stories260K")


@pytest.mark.parametrize(("dtype", "stored", "exponent"), [("bfloat16", "BF16", 0x7F80), ("float16", "F16", 0x7C00)])
def test_every_finite_16_bit_value_comes_back_also_by_way_of_fp32(dtype, stored, exponent, tmp_path):
    patterns = np.arange(1 << 16, dtype="<u2")
    finite = patterns[patterns & exponent != exponent]
    shapes = {name: list(t.shape) for name, t in TENSORS.items()} | {EMBEDDING: [1700, 40], HEAD: [1700, 40]}
    source = save_model(tmp_path / "source", {}, vocab_size=1700)
    tensors = {name: (stored, shape, np.resize(finite, shape).tobytes()) for name, shape in shapes.items()}
    write_tensors(source / "model.safetensors", tensors)
    run("lm-convert", source, tmp_path / "wide")
    assert_same_tensors(exported(tmp_path / "wide", "--dtype", dtype), source)


def test_split_weights_are_the_same_model(split, plain, small):
    assert_same_tensors(exported(split), plain)
    assert evaluate(split, small.validation, "pad", 32, 200) == evaluate(plain, small.validation, "pad", 32, 200)


def test_an_export_in_parts_and_over_other_parts(tmp_path):
    wide = {name: np.resize(TENSORS[name], (8000, 40)) for name in (EMBEDDING, HEAD)}  # 1.2 MiB each
    source, export = save_model(tmp_path / "source", TENSORS | wide, vocab_size=8000), tmp_path / "export"
    export.mkdir()
    (export / "notes.txt").write_text("mine")
    for size, limit, count in [("5G", 5 << 30, 1), ("1M", 1 << 20, 3), ("2MB", 2 << 20, 2), ("3M", 3 << 20, 1)]:
        run("lm-convert", source, export, "--max_shard_size", size)
        parts = {path.name: read_header(path)[0] for path in export.glob("*.safetensors")}
        names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        weights = {*names, INDEX} if count > 1 else {"model.safetensors"}
        others = {"config.json", "generation_config.json", "README.md", "notes.txt"}
        assert {path.name for path in export.iterdir()} == weights | others
        assert all(
            len(part) == 1 or max(e["data_offsets"][1] for e in part.values()) <= limit for part in parts.values()
        )
        assert_same_tensors(export, source)
        if count > 1:
            index = json.loads((export / INDEX).read_text())
            assert index["weight_map"] == {name: part for part in parts for name in parts[part]}
            assert index["metadata"]["total_size"] == sum(len(t[2]) for t in stored_tensors(source).values())


def test_a_model_or_a_config_that_is_no_export_is_not_overwritten(plain, split, tmp_path):
    saved_again = exported(plain)
    config = json.loads((saved_again / "config.json").read_text())
    (saved_again / "config.json").write_text(json.dumps(config | {"transformers_version": "5.0.0"}))
    same_version = save_model(tmp_path / "old", TENSORS, transformers_version="4.43.0", torch_dtype="float32")
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "config.json").write_text("// my settings")
    for output in (split, saved_again, same_version, tmp_path / "project"):
        before = folder_bytes(output)
        refused("lm-convert", plain, output, saying=[output / "config.json", "another folder"])
        assert folder_bytes(output) == before


@pytest.mark.parametrize(
    "name", ["model.safetensors", "model-00001-of-00002.safetensors", INDEX, "tokenizer.json", "generation_config.json"]
)
@pytest.mark.parametrize("beside_an_export", [False, True])
def test_a_foreign_or_edited_file_in_the_way_is_refused(name, beside_an_export, trained, tmp_path):
    if beside_an_export:
        run("lm-convert", trained, tmp_path)
    with (tmp_path / name).open("a") as file:
        file.write("\n")
    before = folder_bytes(tmp_path)
    refused("lm-convert", trained, tmp_path, saying=[tmp_path / name, "another folder"])
    assert folder_bytes(tmp_path) == before


def test_a_copy_of_a_checkpoint_s_config_is_no_export(trained, tmp_path):
    shutil.copy(next(trained.glob("model_*/config.json")), tmp_path)
    refused("lm-convert", trained, tmp_path, saying=[tmp_path / "config.json"])


def test_an_export_that_was_killed_at_any_rename_can_be_run_again(trained, tmp_path):
    output, trace = tmp_path / "export", tmp_path / "trace"
    run("lm-convert", trained, output)
    wanted = folder_bytes(output)
    run("lm-convert", trained, output, prefix=with_file_fault(calls="rename", place=output, trace=trace))
    for occurrence in range(1, len(trace.read_text().splitlines()) + 1):
        run("lm-convert", trained, output, "--dtype=bfloat16")
        killing = with_file_fault(calls="rename", place=output, occurrence=occurrence, action="kill")
        run("lm-convert", trained, output, "--dtype=float16", prefix=killing, status=-9)
        run("lm-convert", trained, output)
        assert folder_bytes(output) == wanted


def test_the_card_tells_of_the_run(trained, tmp_path):
    scores = {line["update_step"]: line for line in metrics(trained) if "eval_perplexity" in line}
    settings = saved_settings(trained)
    for step, scored in [(4, 4), (3, 2)]:
        run("lm-convert", trained / f"model_{step}", tmp_path)
        card = (tmp_path / "README.md").read_text()
        assert f"**{scores[scored]['eval_perplexity']:.6g}** on {scores[scored]['eval_tokens']} " in card
        assert f"at step {scored}" in card and ("before this checkpoint" in card) == (scored < step)
        assert f"| Data hash | `{settings['data_hash']}` |" in card and settings["val_data_hash"] in card
        assert "| Recipe | `relora` |" in card and "`lora` layers of rank 3" in card
        state = json.loads((trained / f"model_{step}" / "training_state.json").read_text())
        assert json.loads(re.search(r"```json\n(.*?)```", card, re.DOTALL)[1]) == state["settings"]


def test_the_card_reads_metrics_that_an_editor_saved_or_a_live_run_is_writing(trained, tmp_path):
    edited = shutil.copytree(trained, tmp_path / "edited")
    line = '{"update_step": 2.0, "eval_perplexity": 12.5, "eval_tokens": 7}'
    (edited / "metrics.jsonl").write_bytes(f"\ufeff{line}\r{line.replace('12', '13')[:-3]}".encode())
    assert "**12.5** on 7 validation tokens, at step 2," in (exported(edited) / "README.md").read_text()


def test_a_checkpoint_in_another_run_s_folder_gets_none_of_its_scores(trained, tmp_path):
    other = shutil.copytree(trained, tmp_path / "other")
    settings = saved_settings(other)
    settings["options"]["seed"] += 1
    (other / "settings.json").write_text(json.dumps(settings))
    card = (exported(other) / "README.md").read_text()
    assert "None was recorded" in card and settings["data_hash"] in card


def test_a_card_that_the_user_wrote_or_edited_stays(trained, tmp_path):
    run("lm-convert", trained / "model_2", tmp_path)
    card = tmp_path / "README.md"
    ours = card.read_text()
    for text in ("mine", "", ours.replace("## Training", "## How I trained it"), ours + "A note.\n"):
        card.write_text(text)
        assert "stays" in run("lm-convert", trained, tmp_path).stderr
        assert card.read_text() == text


def test_a_published_card_is_kept_through_two_exports(plain, tmp_path):
    (plain / "README.md").write_text("---\nlicense: mit\n---\nBy its makers.")
    run("lm-convert", exported(plain), tmp_path / "again", "--dtype", "float16")
    card = (tmp_path / "again" / "README.md").read_text()
    assert card.startswith("---\nlicense: mit\n---\nBy its makers.\n")
    assert re.findall(r"Exported by lm-convert in (\w+)", card) == ["float16"]


def argonne_name(name):
    words = {"layers": "blocks", "self_attn": "attn", "input_layernorm": "input_norm"}
    words["post_attention_layernorm"] = "post_norm"
    return ".".join(words.get(word, word) for word in name.removeprefix("model.").split("."))


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=["embedding", "head", "both"])
def test_argonne_s_names_and_its_tied_head(stored, tmp_path):
    tied = {name: tensor for name, tensor in TENSORS.items() if name != HEAD}
    tensors = {name: t for name, t in tied.items() if name != EMBEDDING} | dict.fromkeys(stored, TENSORS[EMBEDDING])
    keys = {"model_type": "argonne2", "n_embd": 40, "sliding_window": None, "hidden_dropout": 0.0, "logit_softcap": 0.0}
    export = exported(save_model(tmp_path / "argonne", {argonne_name(n): t for n, t in tensors.items()}, **keys))
    assert_same_tensors(export, save_model(tmp_path / "tied", tied))
    config = json.loads((export / "config.json").read_text())
    assert (config["model_type"], config["tie_word_embeddings"]) == ("llama", True)


@pytest.mark.parametrize(
    ("form", "prefix", "suffix", "file"),
    [
        ("dense", "_orig_mod.module.", "", None),
        ("lora", "", ".weight", "relora_config.json"),
        ("low-rank", "module.wrapped_model.", ".weight", "relora_config.json"),
        ("sltrain", "wrapped_model.", "", "splora_config.json"),
    ],
)
def test_a_reference_trainer_s_checkpoint(form, prefix, suffix, file, tmp_path):
    layers, tensors = LAYERS[form], random_tensors(LAYERS[form])
    saved = {prefix + name + (suffix if "lora_" in name else ""): tensor for name, tensor in tensors.items()}
    saved[f"{prefix}model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(5, np.float32)
    source = save_model(tmp_path / "model_1000", saved, pad_token_id=-1, max_sequence_length=1024)
    (source / "training_state.json").write_text('{"global_step": 1000, "update_step": 1000, "tokens_seen": 5}')
    (source / "optimizer.pt").touch()
    refused("lm-convert", tmp_path, tmp_path / "export", saying=["another trainer's", source])
    if file:
        (source / file).write_text(json.dumps({"r": layers["rank"] + 1, "lora_alpha": 1}))
        refused("lm-convert", source, tmp_path / "export", saying=[source / file, "rank"])
        (source / file).write_text(json.dumps({"r": layers["rank"], "lora_alpha": layers["scale"] * layers["rank"]}))
    found, expected = load_file(exported(source) / "model.safetensors"), merged(tensors, layers)
    assert found.keys() == expected.keys()
    assert all(np.abs(found[name] - expected[name]).max() < 1e-6 for name in found)


def test_end_ids_the_chat_template_and_special_tokens_outlast_training(small, trained, tmp_path):
    source = tmp_path / "source"
    run("lm-convert", trained, source)
    template = "{% for m in messages %}«{{ m.content }}»\n{% endfor %}"
    (source / "chat_template.jinja").write_text(template)
    (source / "special_tokens_map.json").write_text('{"additional_special_tokens": ["<|endoftext|>"]}')
    generation = {"eos_token_id": [10, 256], "do_sample": True, "temperature": 0.6}
    (source / "generation_config.json").write_text(json.dumps(generation))
    for stop in (1, 2):
        small.train(tmp_path / "run", model_config=None, init_from=source, stop_after=stop, status=75)
    for model in (tmp_path / "run", source):
        files = {path.stem: json.loads(path.read_text()) for path in exported(model).glob("*config.json")}
        assert files["config"]["eos_token_id"] == files["generation_config"]["eos_token_id"] == [256, 10]
        assert files["tokenizer_config"]["chat_template"] == template
        assert files["tokenizer_config"]["additional_special_tokens"] == ["<|endoftext|>"]
    assert files["generation_config"]["temperature"] == 0.6

    named = shutil.copytree(trained / "model_1", tmp_path / "named")
    settings = json.loads((named / "tokenizer_config.json").read_text())
    (named / "tokenizer_config.json").write_text(json.dumps(settings | {"padding_side": "left"}))
    small.train(tmp_path / "more", model_config=None, init_from=source, tokenizer_path=named, stop_after=1, status=75)
    for folder in (exported(source, "--tokenizer_path", named), tmp_path / "more" / "model_1"):
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        assert (settings["chat_template"], settings["padding_side"]) == (template, "left")


def test_rows_longer_than_a_sliding_window_are_refused(small, tmp_path):
    model = save_model(tmp_path / "mistral", TENSORS, model_type="mistral", sliding_window=16)
    saying = ["17", "sliding_window of 16"]
    small.refuse(tmp_path / "run", saying, model_config=None, init_from=model, max_length=17, layout="stream")
    scoring = ["--checkpoint", model, "--data_path", small.validation, "--layout", "stream"]
    refused("lm-eval", *scoring, "--max_length", 17, saying=saying)
    refused(
        "lm-eval", "generate", "--checkpoint", model, "--prompt_ids", "1,2", "--max_new_tokens", 40, saying=saying[1:]
    )
    run("lm-eval", *scoring, "--max_length", 16)


@pytest.mark.parametrize(
    ("file", "saying"),
    [
        ("pytorch_model-00001-of-00002.bin", ["pickled", "save_file"]),
        ("checkpoint_step_100.pt", ["pickled", "save_file"]),
        ("adapter_model.safetensors", ["PEFT adapter"]),
        ("consolidated.00.pth", ["Meta"]),
        ("model.Q4_K_M.gguf", ["GGUF"]),
        ("model-00001-of-00002.safetensors", [INDEX]),
    ],
)
def test_other_formats_are_refused_by_name(file, saying, tmp_path):
    (tmp_path / file).touch()
    for path in (tmp_path, tmp_path / file):
        refused("lm-convert", path, tmp_path / "export", saying=[tmp_path / file, *saying])


@pytest.mark.parametrize(
    ("tensors", "config", "saying"),
    [
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(10, np.float32)}, {}, ["q_norm"]),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(40, np.float32)}, {}, ["q_proj.bias", "LlamaForCausalLM"]),
        ({}, {"model_type": "qwen2"}, ["no tensor", "q_proj.bias"]),
        ({HEAD: TENSORS[HEAD].astype(np.int8)}, {}, [HEAD, "I8"]),
        ({"module." + HEAD: TENSORS[HEAD]}, {}, [HEAD, "keep one"]),
        ({}, {"vocab_size": 1 << 24, "hidden_size": 1 << 16, "head_dim": 8}, [EMBEDDING, "shape"]),
        ({}, {"model_type": "argonne2", "qk_norm": True}, ["qk_norm"]),
        ({"two\nlines\x1b[2J": TENSORS[HEAD]}, {}, ["two", "lines"]),
        ({}, {"model_type": "gemma3_text"}, ["model_type", "gemma3_text"]),
    ],
)
def test_another_function_is_refused_by_name(tensors, config, saying, tmp_path):
    source = save_model(tmp_path / "source", TENSORS | tensors, **config)
    refused("lm-convert", source, tmp_path / "export", saying=[source, *saying])
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(
    ("head_at", "lost_padding", "extra_bytes", "saying"),
    [
        (lambda first: first, 0, 0, None),
        (lambda first: first, 4, 0, "where its header gives"),
        (lambda first: first, 0, 1, "where its header gives"),
        (lambda first: first, 0, -1, "cut short"),
        (lambda first: first + 4, 0, 4, "do not follow"),
        (lambda first: first - 4, 0, -4, "overlap"),
        (lambda first: 0, 0, 0, "overlap"),
    ],
    ids=["sound", "short length", "trailing byte", "cut", "hole", "overlap", "alias"],
)
def test_a_file_s_layout_is_judged_as_the_library_judges_it(plain, head_at, lost_padding, extra_bytes, saying):
    path, tensors = plain / "model.safetensors", stored_tensors(plain)
    tensors[HEAD] = tensors.pop(HEAD)  # now the last
    write_tensors(path, tensors | {"rotary_emb.inv_freq": ("F32", [0], b"")} if not saying else tensors)
    header, start = read_header(path)
    first, end = header[HEAD]["data_offsets"]
    header[HEAD]["data_offsets"] = [head_at(first), head_at(first) + end - first]
    text, data = json.dumps(header).encode() + b" " * 8, path.read_bytes()[start:]
    data = (data + bytes(8))[: len(data) + extra_bytes]
    path.write_bytes((len(text) - lost_padding).to_bytes(8, "little") + text + data)
    if saying:
        with pytest.raises(SafetensorError):
            load_file(path)
        refused("lm-convert", plain, plain.with_name("export"), saying=[path, saying])
    else:
        assert np.array_equal(load_file(exported(plain) / path.name)[HEAD], load_file(path)[HEAD])


def test_a_damaged_index_or_a_missing_part_is_refused(split, plain):
    export = exported(plain)
    before, places = folder_bytes(export), json.loads((split / INDEX).read_text())["weight_map"]
    elsewhere = next(part for part in places.values() if part != places[HEAD])
    for changes, saying in [
        ({HEAD: "../plain/model.safetensors"}, [INDEX, HEAD, "beside"]),
        ({HEAD: 3}, [INDEX, HEAD]),
        ({HEAD: elsewhere}, [INDEX, HEAD, elsewhere]),
        ({HEAD: "gone.safetensors"}, ["gone.safetensors", "missing"]),
    ]:
        (split / INDEX).write_text(json.dumps({"weight_map": places | changes}))
        refused("lm-convert", split, export, saying=saying)
    (split / INDEX).write_text("{}")
    refused("lm-convert", split, export, saying=[INDEX, "weight_map"])
    assert folder_bytes(export) == before


def test_files_as_windows_saves_them_give_the_same_model(split, plain):
    (split / "generation_config.json").write_text('{"eos_token_id": [3.0, "4"]}')
    for name, encoding in [(INDEX, "utf-16"), ("config.json", "utf-8-sig"), ("generation_config.json", "utf-8-sig")]:
        text = json.dumps(json.loads((split / name).read_text()), indent=2)
        (split / name).write_text(text, encoding=encoding, newline="\r\n")
    export = exported(split)
    assert_same_tensors(export, plain)
    assert json.loads((export / "config.json").read_text()).items() >= (CONFIG | {"eos_token_id": [3, 4]}).items()
