"""lm-train, lm-eval and lm-convert on bad input: one line, exit 2, and nothing written."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file
from support.programs import refused, run
from support.small_run import CONFIG, folder_bytes, metrics


@pytest.fixture
def unused(tmp_path):
    """An output path that must not come into being."""
    yield tmp_path / "output"
    assert not list(tmp_path.glob("output*"))


def write_bare(path, tokens):
    header = b"".join(word.to_bytes(4, "little") for word in (20240520, 1, len(tokens))).ljust(1024, b"\0")
    path.write_bytes(header + b"".join(token.to_bytes(2, "little") for token in tokens))
    return path


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"warmup_step": 3}, ["--warmup_step", "did you mean --warmup_steps"]),
        ({"deepspeed": "x"}, ["--deepspeed; --help"]),
        ({"lr": "fast"}, ["--lr", "'fast'"]),
        ({"batch_size": 0}, ["--batch_size", "at least 1"]),
        ({"batch_size": None, "total_batch_size": None}, ["--batch_size"]),
        ({"gradient_accumulation": 2}, ["--gradient_accumulation", "11"]),
        ({"scheduler": "cosin"}, ["--scheduler", "cosine_restarts"]),
        ({"adam_beta2": 1}, ["--adam_beta2"]),
        ({"device": "cuda"}, ["--device cuda"]),
        ({"tf32": "true"}, ["--tf32", "GPU"]),
        ({"self_test_only": "rope"}, ["--self_test"]),
        ({"model_config": None}, ["--model_config"]),
        ({"data_path": None}, ["--data_path"]),
        ({"data_path": "no\nfile.bin"}, ["no?file.bin", "No such file"]),
        ({"val_data_path": "absent.bin"}, ["absent.bin"]),
        ({"init_from": "absent"}, ["absent", "no such folder"]),
        ({"max_epochs": 0.01}, ["--max_epochs"]),
    ],
)
def test_a_bad_flag(small, unused, changes, saying):
    small.refuse(unused, saying, **changes)


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launcher_that_mpi_does_not_know(small, unused, variable):
    refused("lm-train", *small.arguments(unused, {}), env={variable: "4"}, saying=[f"{variable} is 4", "mpiexec"])


def test_three_ranks_print_one_line(small, unused):
    small.refuse(unused, ["--lr"], ranks=3, lr="fast")
    small.refuse(unused, ["absent.bin"], ranks=3, data_path="absent.bin")


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ('{\n "hidden_size": 40,\n}', ["line 3"]),
        ("", ["line 1"]),
        ("[]", ["object"]),
        ("[" * 100000, ["depth"]),
        (json.dumps({key: CONFIG[key] for key in CONFIG if key != "hidden_size"}), ["hidden_size", "missing"]),
        (json.dumps(CONFIG | {"hidden_size": 42, "head_dim": 8}), ["num_attention_heads", "42"]),
        (json.dumps(CONFIG | {"hidden_size": 2**40}), ["hidden_size", "too large"]),
        (json.dumps(CONFIG | {"num_hidden_layers": -1}), ["num_hidden_layers"]),
        (json.dumps(CONFIG | {"attention_dropout": 1}), ["attention_dropout"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_bad_config(small, tmp_path, unused, text, saying):
    config = tmp_path / "bad.json"
    config.write_text(text)
    small.refuse(unused, [config, *saying], model_config=config)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows_is_the_same_config(small, finished, tmp_path, encoding):
    config = tmp_path / "windows.json"
    config.write_text(json.dumps(CONFIG, indent="\t"), encoding=encoding, newline="\r\n")
    small.train(tmp_path / "run", model_config=config)
    assert metrics(tmp_path / "run") == metrics(finished)


def test_a_model_that_cannot_fit(small, tmp_path, unused):
    config = tmp_path / "huge.json"
    config.write_text(json.dumps(CONFIG | {"hidden_size": 2**18, "head_dim": 8, "intermediate_size": 2**18}))
    small.refuse(unused, ["needs", "TiB", "smaller model"], model_config=config)


@pytest.mark.parametrize("damage", ["magic", "truncated", "missing"])
def test_a_bad_shard(small, finished, tmp_path, unused, damage):
    dataset = shutil.copytree(small.dataset.parent, tmp_path / "dataset") / small.dataset.name
    shard = dataset.with_name("train-00001.bin")
    content = shard.read_bytes()
    shard.unlink()
    if damage != "missing":
        shard.write_bytes(b"GGUF" + content[4:] if damage == "magic" else content[:-10])
    saying = [shard, {"magic": "magic", "truncated": len(content) - 10, "missing": "missing"}[damage]]
    small.refuse(unused, saying, data_path=dataset)
    refused("lm-eval", "--checkpoint", finished, "--data_path", dataset, saying=saying)


def test_an_id_beyond_the_vocabulary_names_the_document(small, finished, tmp_path, unused):
    config = tmp_path / "narrow.json"
    config.write_text(json.dumps(CONFIG | {"vocab_size": 256}))
    small.refuse(unused, ["train.bin", "document", "vocab_size", 257], model_config=config, data_path=small.tokens)
    bare = write_bare(tmp_path / "bare.bin", [1] * 100 + [300] + [1] * 100)
    small.refuse(unused, [bare, 100, 300, "vocab_size"], data_path=bare, ranks=2)
    small.refuse(unused, [bare, 300], val_data_path=bare, layout="stream")
    refused("lm-eval", "--checkpoint", finished, "--data_path", bare, "--max_length", 48, saying=[bare, 300])


def test_a_bad_id_met_later_on_one_rank_costs_no_update(small, tmp_path):
    bare = write_bare(tmp_path / "bare.bin", [1] * (3 * 11 * 48 + 5) + [300] + [1] * 1000)
    result = small.train(tmp_path / "run", data_path=bare, shuffle="false", ranks=3, status=2)
    assert result.stderr.count("error:") == 1 and (tmp_path / "run" / "model_3").is_dir()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_bad_id_in_an_early_projection_s_refresh_changes_no_saved_state(small, tmp_path, ranks):
    """The id is in the last micro-batch of step 4, whose refresh would move GoLore's momentum."""
    bare = write_bare(tmp_path / "bare.bin", [i % 251 for i in range(4 * 11 * 48 - 5)] + [300] + [1] * 1000)
    options = {"data_path": bare, "shuffle": "false", "batch_size": 2, "ranks": ranks, "grad_clipping": 0}
    options |= {"optimizer": "golore_adamw", "rank": 4, "update_proj_gap": 3, "project_early": "true"}
    small.train(tmp_path / "bad", status=2, **options)
    small.train(tmp_path / "stopped", status=75, stop_after=3, **options)
    saved, expected = (folder_bytes(tmp_path / name / "model_3") for name in ("bad", "stopped"))
    assert expected and [name for name in expected if saved[name] != expected[name]] == []


def test_what_is_not_a_model(small, tmp_path, unused):
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled" / "pytorch_model.bin").touch()
    for path, cause in [(tmp_path, "no checkpoint"), (small.config, "is a file"), (tmp_path / "pickled", "pickled")]:
        refused("lm-eval", "--checkpoint", path, "--data_path", small.tokens, saying=[path, cause])
        refused("lm-convert", path, unused, saying=[path, cause])
    refused("lm-convert", tmp_path, saying=["two folders"])


def test_a_failed_export_leaves_the_earlier_one(finished, tmp_path, unused):
    export = tmp_path / "export"
    run("lm-convert", finished / "model_6", export)
    (export / "README.md").write_text("mine")
    earlier = folder_bytes(export)
    damaged = shutil.copytree(finished / "model_12", tmp_path / "damaged")
    (damaged / "training_state.json").unlink()  # so that the damage shows only once the export is under way
    last = damaged / "weights-00003.h5"
    last.write_bytes(last.read_bytes()[:-100])
    for output in (export, unused):
        refused("lm-convert", damaged, output, saying=[last, "cut short"])
    refused("lm-convert", export, export, saying=["overwrite"])
    refused("lm-convert", export, damaged, saying=["overwrite"])
    assert folder_bytes(export) == earlier

    run("lm-convert", finished, export)
    later = folder_bytes(export)
    assert later.keys() == earlier.keys() and later["model.safetensors"] != earlier["model.safetensors"]


def test_a_cut_export_is_refused(small, finished, tmp_path):
    run("lm-convert", finished, tmp_path / "export")
    weights = tmp_path / "export" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    refused("lm-eval", "--checkpoint", weights.parent, "--data_path", small.tokens, saying=[weights, "cut short"])


def test_a_stored_head_must_equal_the_embedding_that_it_is_tied_to(small, finished, tmp_path):
    run("lm-convert", finished, tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    arguments = ["--checkpoint", tmp_path, "--data_path", small.validation]
    refused("lm-eval", *arguments, saying=["lm_head.weight", "tie_word_embeddings"])
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}, tmp_path / "model.safetensors")
    assert "perplexity" in run("lm-eval", *arguments).stdout


def test_a_models_tokenizer_is_not_swapped(small, finished, tmp_path, unused):
    other = json.loads((finished / "model_12" / "tokenizer.json").read_text().replace("<|endoftext|>", "<end>"))
    (tmp_path / "tokenizer.json").write_text(json.dumps(other))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    refused("lm-convert", finished, unused, "--tokenizer_path", tmp_path, saying=[tmp_path, "--tokenizer_path"])
    small.refuse(unused, [tmp_path, "tokenizer"], tokenizer_path=tmp_path)
    bare = write_bare(tmp_path / "bare.bin", [1, 2, 3] * 100)
    small.train(tmp_path / "run", data_path=bare, tokenizer_path="bytes", stop_after=1, status=75)
    small.refuse(tmp_path / "run", [tmp_path, "model_1"], data_path=bare, tokenizer_path=tmp_path)


def test_an_hdf5_file_of_another_kind_is_not_overwritten(small, finished, tmp_path):
    mine = shutil.copy(finished / "model_12" / "weights-00000.h5", tmp_path / "train.h5")
    before = folder_bytes(tmp_path)
    text = small.tokens.with_suffix(".jsonl")
    refused("lm-tokenize", "--tokenizer", "bytes", "--output", tmp_path, text, saying=[mine, "not overwritten"])
    refused("lm-shard", "--output", mine, small.tokens, saying=[mine, "not overwritten"])
    assert folder_bytes(tmp_path) == before
