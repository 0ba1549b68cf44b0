"""lm-train and lm-eval, handed data that they cannot use, print a command. Each test runs it in a shell."""

import gzip
import json
import re
import subprocess

import numpy as np
import pytest
from support.foreign_tokens import chunks, documents, save_as_relora, write_array, write_megatron, write_parquet
from support.programs import ENVIRONMENT, refused, run
from support.small_tokenizers import save_tokenizer
from support.token_files import read_ids, texts
from support.tokenizing import json_lines

AWKWARD = "it's $HOME; a `b`"
TRAINING, HELD_OUT = documents("t", 60), documents("v", 30)
SHORT = {"num_training_steps": 2, "warmup_steps": 0}


def megatron(folder):
    return write_megatron(folder / "t", TRAINING, "i4"), f"{write_megatron(folder / 'v', HELD_OUT)}.idx"


def nanogpt(folder):
    write_array(folder / "train.bin", TRAINING, "u4")
    return folder, write_array(folder / "val.bin", HELD_OUT)


def build_nanogpt(folder):
    folder.mkdir()
    for i, part in enumerate(np.split(np.concatenate(TRAINING).astype("u2"), [99]), 1):
        np.save(folder / f"edufineweb_train_{i:06}", part)
    np.save(folder / "edufineweb_val_000000", np.concatenate(HELD_OUT).astype("u2"))
    return folder, folder


def relora(folder):
    save_as_relora(folder, train=chunks(TRAINING, 48), validation=chunks(HELD_OUT, 48))
    return folder, folder


def parquet_ids(folder):
    return [write_parquet(folder / f"{i}.parquet", input_ids=rows) for i, rows in enumerate((TRAINING, HELD_OUT))]


def parquet_text(folder):
    for i, lines in enumerate((texts("t", 60)[:20], texts("t", 60)[20:])):
        write_parquet(folder / "t" / f"dump-{i}" / "000.parquet", text=lines)
    return folder / "t", write_parquet(folder / "v.parquet", text=texts("v", 30))


def raw_c4(folder):
    folder.mkdir()
    files = {"train.0": texts("t", 60)[:20], "train.1": texts("t", 60)[20:], "validation.0": texts("v", 30)}
    for name, lines in files.items():
        (folder / f"c4-{name}.json.gz").write_bytes(gzip.compress(json_lines(lines)))
    return folder, folder / "c4-validation.[!1]*.gz"


def follow(message, folder):
    """Runs the command that the message ends with, and gives the dataset that it names."""
    output, command = re.search(r"give (\S+) in its place, after running: (.*)", message).groups()
    subprocess.run(["sh", "-c", command], cwd=folder, env=ENVIRONMENT, check=True)
    return folder / output


def documents_of(path):
    return [document.tolist() for document in read_ids(path)[0]]


def advice_of_training(small, folder, **changes):
    return refused("lm-train", *small.arguments(folder / "run", changes), saying=[], cwd=folder)


@pytest.mark.parametrize("write", [megatron, nanogpt, build_nanogpt, relora, parquet_ids, parquet_text, raw_c4])
def test_the_commands_of_lm_train_lead_to_a_run(small, tmp_path, write):
    training, held_out = write(tmp_path / AWKWARD)
    training = follow(advice_of_training(small, tmp_path, data_path=training, tokenizer_path="bytes"), tmp_path)
    held_out = follow(advice_of_training(small, tmp_path, data_path=training, val_data_path=held_out), tmp_path)
    wanted = [chunks(split, 48) if write is relora else split for split in (TRAINING, HELD_OUT)]
    assert sorted(documents_of(training)) == sorted(wanted[0]) and documents_of(held_out) == wanted[1]
    small.train(tmp_path / "run", data_path=training, val_data_path=held_out, **SHORT)


@pytest.mark.parametrize("write", [megatron, nanogpt, relora, parquet_ids])
def test_the_commands_of_lm_eval_lead_to_a_score(finished, tmp_path, write):
    options = ["--checkpoint", finished, "--max_length=48", "--json", "--data_path"]
    message = refused("lm-eval", *options, write(tmp_path / AWKWARD)[1], saying=[], cwd=tmp_path)
    wanted = chunks(HELD_OUT, 48) if write is relora else HELD_OUT
    figures = json.loads(run("lm-eval", *options, follow(message, tmp_path)).stdout)
    assert figures["tokens"] == sum(min(len(document), 48) - 1 for document in wanted)


def test_a_plan_gives_the_commands_too(small, tmp_path):
    training, held_out = megatron(tmp_path)
    for changes in ({"data_path": training}, {"val_data_path": held_out}):
        log = run("lm-train", "--plan", *small.arguments(tmp_path / "run", changes), cwd=tmp_path).stderr
        assert sorted(documents_of(follow(log, tmp_path))) == sorted(TRAINING if "data_path" in changes else HELD_OUT)


def test_another_tokenizer_is_refused_with_the_remedy(small, tmp_path):
    def tokenize(name, tokenizer):
        (tmp_path / f"{name}.jsonl").write_bytes(json_lines(texts(name, 60)))
        run("lm-tokenize", "--tokenizer", tokenizer, "--output", tmp_path, tmp_path / f"{name}.jsonl")
        return tmp_path / f"{name}.bin"

    other = tmp_path / "other"
    run("lm-tokenize", "train", "--vocab_size=260", "--output", other, "-", input=json_lines(texts("o", 60)).decode())
    data = {"data_path": tokenize("t", "bytes"), "val_data_path": tokenize("v", other)}
    assert "leave out --tokenizer_path" in advice_of_training(small, tmp_path, **data, tokenizer_path=other)
    tokenize("v", re.search(r"make it again with --tokenizer (\S+)", advice_of_training(small, tmp_path, **data))[1])
    small.train(tmp_path / "run", **data, **SHORT)


def test_an_undivided_array_trains_as_a_stream_and_replaces_nothing(small, tmp_path):
    text = [list(range(65)) * 90]
    array = write_array(tmp_path / "data" / "train.bin", text)
    first, second = (follow(advice_of_training(small, tmp_path, data_path=array), tmp_path) for _ in range(2))
    assert first != second and documents_of(first) == text
    assert "the stream layout" in small.train(tmp_path / "run", data_path=first, **SHORT).stderr


def test_gpt2s_end_token_is_recognised(small, tmp_path):
    wanted = [[*document, 50256] for document in TRAINING]
    message = advice_of_training(small, tmp_path, data_path=write_array(tmp_path / "train.bin", wanted))
    assert sorted(documents_of(follow(message, tmp_path))) == sorted(wanted)


def test_validation_text_gets_the_tokenizer_in_the_training_data(small, tmp_path):
    text = tmp_path / "v.jsonl"
    text.write_bytes(json_lines(texts("v", 30)))
    tokenizer = save_tokenizer(tmp_path / "tokenizer", "llama2")
    run("lm-tokenize", "--tokenizer", tokenizer, "--output", tmp_path, text)
    changes = {"data_path": tmp_path / "v.bin", "val_data_path": f"c4={text}", "vocab_size": 0}
    made = follow(advice_of_training(small, tmp_path, **changes), tmp_path)
    assert (made.parent / "val-00000.bin").read_bytes() == (tmp_path / "v.bin").read_bytes()
    facts = [json.loads(run("lm-shard", "info", "--json", path).stdout) for path in (made, tmp_path / "v.bin")]
    assert facts[0]["tokenizer_hash"] == facts[1]["tokenizer_hash"]


@pytest.mark.parametrize(("name", "content"), [("x.zip", b"PK\3\4" + bytes(40)), ("x.bin", b"odd"), ("x.txt", b"")])
def test_what_no_command_converts_gets_none(small, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert "after running" not in advice_of_training(small, tmp_path, data_path=tmp_path / name)


@pytest.mark.parametrize("command", ["info", "verify", "show"])
def test_lm_shards_other_commands_advise_too(tmp_path, command):
    message = refused("lm-shard", command, megatron(tmp_path)[1], saying=["Megatron"], cwd=tmp_path)
    assert sorted(documents_of(follow(message, tmp_path))) == sorted(HELD_OUT)


def test_lm_eval_reads_a_table_of_text_itself(finished, tmp_path):
    table = write_parquet(tmp_path / "x.parquet", text=texts("v", 30), input_ids=[[1, 2]] * 30)
    figures = run("lm-eval", "--checkpoint", finished, "--max_length=48", "--json", "--data_path", table).stdout
    assert json.loads(figures)["tokens"] == sum(min(len(document), 48) - 1 for document in HELD_OUT)
