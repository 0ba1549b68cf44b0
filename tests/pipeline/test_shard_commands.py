"""lm-shard info, verify and show."""

import json
import os
import pty
import subprocess

import h5py
import pytest
from support.programs import ROOT, command, refused, run
from support.token_files import END, flip_byte, flip_offset, read_dataset, shard, texts, tokenize, write_bare

TEXTS = texts("t", 400)
TOKENS = sum(len(text.encode()) + 1 for text in TEXTS)
SAMPLE = ROOT / "tests/samples/tokens-v1/notes.bin"


def lines_of_json(*arguments, **options):
    return [json.loads(line) for line in run("lm-shard", *arguments, "--json", **options).stdout.splitlines()]


@pytest.fixture
def dataset(tmp_path):
    shard("--output", tmp_path / "x.h5", "--shard_tokens", 10_000, tokenize(tmp_path / "a.bin", TEXTS))
    return tmp_path / "x.h5"


def test_info_describes_each_kind_of_path(dataset, tmp_path):
    paths = [dataset, tmp_path / "a.bin", tmp_path / "x-00000.bin"]
    whole, file, bare = lines_of_json("info", *paths)
    wanted = {"documents": 400, "tokens": TOKENS, "text_bytes": TOKENS - 400, "dtype": "uint16", "highest_id": END}
    wanted |= {"vocab_size": 257, "eos_token_id": END, "tokenizer_hash": file["tokenizer_hash"]}
    assert whole.items() >= (wanted | {"kind": "dataset", "shards": TOKENS // 10_000 + 1}).items()
    assert whole["disk_bytes"] == sum(path.stat().st_size for path in tmp_path.glob("x*"))
    assert file.items() >= (wanted | {"kind": "token file", "shards": 1}).items()
    assert bare.items() >= {"kind": "bare", "tokens": 10_000, "documents": None, "tokenizer_hash": None}.items()
    table = dict(line.split(None, 1) for line in run("lm-shard", "info", dataset).stdout.splitlines())
    assert table == {key: str(value) for key, value in whole.items()}
    assert lines_of_json("info", SAMPLE)[0]["data_hash"] == "3776679fa46e7dcb"


def test_verify_passes_sound_data_and_says_what_it_could_not_check(dataset, tmp_path):
    paths = [dataset, tmp_path / "a.h5", write_bare(tmp_path / "b.bin", [1]), tokenize(tmp_path / "none.bin", [])]
    results = lines_of_json("verify", *paths)
    assert [(r["ok"], r["checksums"], r["problems"]) for r in results] == [(True, i != 2, []) for i in range(4)]
    lines = run("lm-shard", "verify", *paths).stdout.splitlines()
    assert f"x.h5: ok, {TOKENS} tokens" in lines[0] and "without checksums" in lines[2]


def test_verify_names_every_damaged_file(dataset, tmp_path):
    flip_byte(tmp_path / "x-00001.bin", 10_000)
    refused("lm-shard", "verify", dataset, saying=["x-00001.bin: checksum"])
    (tmp_path / "x-00002.bin").unlink()
    os.truncate(tmp_path / "x-00004.bin", 2000)
    flip_offset(dataset)
    wanted = ["'document_offsets'", "x-00001.bin: checksum", "x-00002.bin: missing", "x-00004.bin: truncated"]
    damaged, sound = lines_of_json("verify", dataset, tmp_path / "a.bin", status=2)
    log = run("lm-shard", "verify", dataset, tmp_path / "a.bin", status=2).stderr.splitlines()
    assert sound["ok"] and not damaged["ok"]
    for fragment, problem, line in zip(wanted, damaged["problems"], log, strict=True):
        assert fragment in problem and problem in line


def test_verify_checks_a_shard_named_alone_against_its_dataset(dataset, tmp_path):
    flip_byte(tmp_path / "x-00001.bin", 10_000)
    write_bare(tmp_path / "x-00099.bin", [1])
    results = lines_of_json("verify", tmp_path / "x-000[09][019].bin", status=2)
    assert [(r["ok"], r["checksums"]) for r in results] == [(True, True), (False, True), (True, False)]
    assert "ok, 10000 tokens in 1 file\n" in run("lm-shard", "verify", tmp_path / "x-00002.bin").stdout


@pytest.mark.parametrize("name", ["info", "verify"])
def test_a_folder_or_a_pattern_stands_for_the_data_in_it(name, dataset, tmp_path):
    files = [tmp_path / "a.bin", tokenize(tmp_path / "b.bin", ["b"]), write_bare(tmp_path / "c.bin", [1])]
    h5py.File(tmp_path / "foreign.h5", "w").close()
    assert lines_of_json(name, tmp_path) == lines_of_json(name, *files, dataset)
    assert lines_of_json(name, tmp_path / "?.bin") == lines_of_json(name, *files)
    os.truncate(dataset, 500)
    assert "x.h5: not an HDF5 file" in run("lm-shard", name, tmp_path, status=2).stderr
    files[1].unlink()
    assert "b.bin: missing" in run("lm-shard", name, tmp_path, status=2).stderr


def test_verify_checks_the_ids(dataset, tmp_path):
    bare = write_bare(tmp_path / "bare.bin", [1, 300, 2])
    refused("lm-shard", "verify", "--tokenizer", "bytes", bare, saying=["id 300"])
    refused("lm-shard", "verify", "--tokenizer", "bytes", "--eos_token", "!", dataset, saying=["its tokenizer is"])
    with h5py.File(dataset, "r+") as index:
        index.attrs.modify("highest_id", 200)
    refused("lm-shard", "verify", dataset, saying=["highest id is 256", "says 200"])


def test_show_decodes_documents(dataset):
    documents = read_dataset(dataset)[0]
    shown = lines_of_json("show", dataset, "--count", 1000, "--skip_special_tokens")
    assert [line["text"] for line in shown] == documents
    assert [line["ids"] for line in shown] == [[*text.encode(), END] for text in documents]
    assert run("lm-shard", "show", "--skip_special_tokens", dataset, 1).stdout == documents[1] + "\n"
    assert run("lm-shard", "show", SAMPLE, "--document", 1, "--ids").stdout == "84 101 97 63 256\n"
    end = lines_of_json("info", SAMPLE)[0]["eos_token"]
    last = run("lm-shard", "show", SAMPLE, 3, "--count", 2).stdout
    assert last == f"--- document 3, 24 tokens ---\nThe café shut at noon.{end}\n"
    cut = run("lm-shard", "show", SAMPLE, "--max_tokens", 4)
    assert cut.stdout == "Rain\n" and "has 11 tokens" in cut.stderr


def test_show_gives_back_the_text_under_a_real_tokenizer(shared, tmp_path):
    text = "Déjà vu,\n\t東京 🙂 and all."
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}) + "\n")
    run("lm-tokenize", "--tokenizer", shared / "tokenizers/gpt2", "--output", tmp_path, tmp_path / "a.jsonl")
    shard("--output", tmp_path / "x.h5", tmp_path / "a.bin")
    assert run("lm-shard", "show", tmp_path / "x.h5").stdout == text + "<|endoftext|>\n"


def test_a_terminal_gets_no_control_characters(tmp_path):
    path = tokenize(tmp_path / "a.bin", ["a\x1b[2Jb\u009bc"])
    screen, terminal = pty.openpty()
    subprocess.run(command("lm-shard", "show", "--skip_special_tokens", path), stdout=terminal, check=True)
    assert os.read(screen, 100).rstrip() == b"a?[2Jb?c"
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("name", ["info", "verify", "show"])
def test_each_has_help_and_refuses_bad_usage(name, tmp_path):
    assert f"lm-shard {name}" in run("lm-shard", name, "--help").stdout
    refused("lm-shard", name, saying=[name, "path"])
    refused("lm-shard", name, tmp_path / "absent.h5", saying=["absent.h5: No such file"])
    refused("lm-shard", name, "--jsn", SAMPLE, saying=["did you mean --json"])


def test_show_refuses_a_document_that_is_not_there(tmp_path):
    bare = write_bare(tmp_path / "a.bin", [1, 9, 2, 9])
    refused("lm-shard", "show", SAMPLE, 4, saying=["no document 4", "its 4 documents"])
    refused("lm-shard", "show", SAMPLE, "last", saying=["'last'"])
    refused("lm-shard", "show", "--eos_token_id", 9, bare, 2, saying=["no document 2", "its 2 documents"])
    refused("lm-shard", "show", bare, saying=["--eos_token_id"])
