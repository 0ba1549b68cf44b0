"""lm-tokenize's command line: the end token, special tokens, token width, and where inputs and outputs are."""

import gzip
import json
import os
import subprocess

import h5py
import pytest
from support.programs import refused, run
from support.tokenizing import (
    byte_ids,
    expect_refusal,
    json_lines,
    many_texts,
    outputs_in,
    read_documents,
    tokenize,
    tokenize_bytes,
    write_files,
    zstd_frame,
)


def unigram_file(folder, size, **sections):
    vocab = [["<unk>", 0], *([f"w{i}", -1] for i in range(1, size))]
    spec = {"model": {"type": "Unigram", "unk_id": 0, "vocab": vocab}, **sections}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder / "tokenizer.json"


def texts_in(folder):
    """The one document of each token file, by the file's name."""
    return {path.stem: bytes(read_documents(path)[0][:-1]).decode() for path in folder.glob("*.bin")}


def test_a_spelt_out_end_token_is_not_doubled_or_stays_text(tmp_path):
    texts = ["a<|endoftext|>", "<|endoftext|>b", ""]
    assert tokenize(tmp_path, "bytes", json_lines(texts)) == [[97, 256], [256, 98, 256], [256]]
    assert tokenize(tmp_path, "bytes", json_lines(texts), "--specials_as_text") == byte_ids(texts)


@pytest.mark.parametrize(
    ("highest", "dtype", "width"), [(65535, "auto", 2), (65535, "uint32", 4), (65536, "auto", 4), (128255, "auto", 4)]
)
def test_width_follows_the_highest_id(tmp_path, highest, dtype, width):
    path = unigram_file(tmp_path, highest, added_tokens=[{"id": highest, "content": "<end>"}])
    assert tokenize(tmp_path, path, json_lines(["w7"]), "--eos_token", "<end>", "--dtype", dtype) == [[7, highest]]
    assert (tmp_path / "tokens" / "input.bin").stat().st_size == 1024 + 2 * width


def test_tokenizers_that_do_not_fit_the_options(tmp_path):
    path = unigram_file(tmp_path, 65536, added_tokens=[{"id": 65536, "content": "<end>"}])
    expect_refusal(tmp_path, tokenizer=path, saying=["--eos_token"])
    expect_refusal(tmp_path, "--eos_token", "w1", "--dtype", "uint16", tokenizer=path, saying=["65536", "uint32"])


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["--thread", "2"], ["--threads"]),
        (["--threads", "0"], ["--threads"]),
        (["--dtype", "int8"], ["uint16"]),
        (["--eos_token", "</s>"], ["no token '</s>'"]),
        (["absent.json"], ["absent.json", "No such file"]),
        (["absent.json", "--skip_bad"], ["absent.json", "No such file"]),
        (["./in.json.gz"], ["would both become", "in.bin"]),
        (["."], ["would both become", "in.bin"]),
        (["-", "-"], ["would both become", "stdin.bin"]),
        (["--stdin_name", "a/b"], ["--stdin_name"]),
        (["--output", "in.json.gz"], ["not a folder"]),
        (["--task", "1"], ["--tasks"]),
        (["--task", "2", "--tasks", "2"], ["from 0"]),
    ],
)
def test_bad_command_lines(tmp_path, options, saying):
    expect_refusal(tmp_path, *options, saying=saying)


def test_no_input(tmp_path):
    arguments = ["lm-tokenize", "--tokenizer", "bytes", "--output", tmp_path / "out"]
    refused(*arguments, saying=["no input files"], stdin=subprocess.DEVNULL)
    refused(*arguments, "-", saying=["standard input", "empty"], input="")
    write_files(tmp_path, {"README.md": b"# Data"})
    refused(*arguments, tmp_path, saying=["no data files"])


def test_an_input_is_never_overwritten(tmp_path):
    (tmp_path / "in.h5").write_bytes(b"text")
    expect_refusal(tmp_path, "--output", ".", "in.h5", saying=["in.h5", "overwrite"])
    assert (tmp_path / "in.h5").read_bytes() == b"text"


def test_a_downloaded_folder(tmp_path):
    data = {
        "top.jsonl": json_lines(["top"]),
        "en/part.json.gz": gzip.compress(json_lines(["en"])),
        "de/train/part.jsonl.zst": zstd_frame(json_lines(["de"])),
        "wiki_00": b"bare",
    }
    strays = ["README.md", "LICENSE", "dataset_infos.json", "en/state.json", "load.py", "en/_SUCCESS", "x.gz.part"]
    strays += ["desktop.ini"]
    hidden = [".gitattributes", ".git/HEAD", "en/._part.json.gz", "__MACOSX/._top.jsonl", ".DS_Store"]
    write_files(tmp_path / "set", data | dict.fromkeys(strays + hidden, b"{stray"))
    write_files(tmp_path, {"blobs/5f3a": json_lines(["linked"])})
    (tmp_path / "set/en/link.json").symlink_to("../../blobs/5f3a")
    (tmp_path / "set/en/loop").symlink_to("..")
    wanted = {"top": "top", "en-part": "en", "de-train-part": "de", "wiki_00": "bare", "en-link": "linked"}

    result = tokenize_bytes(tmp_path, "set/", output="set/tokens")
    assert texts_in(tmp_path / "set/tokens") == wanted
    assert "passed over by name: 8 (LICENSE, README.md, dataset_infos.json, desktop.ini, _SUCCESS," in result.stderr
    assert "5 already finished" in tokenize_bytes(tmp_path / "set", ".", output="tokens").stdout

    (tmp_path / "blobs/5f3a").unlink()
    assert "link.json: No such file" in tokenize_bytes(tmp_path, "set", status=2).stderr


def test_inputs_with_one_base_name(tmp_path):
    wanted = {
        "a-x.json": "a/x.json",
        "a-x.txt": "a/x.txt",
        "b-x": "b/x.json.gz",
        "de-train-y": "de/train/y.json",
        "en-train-y": "en/train/y.json",
        "z": "a/z.json",
    }
    write_files(tmp_path, {path: json_lines([path]) for path in wanted.values()})
    tokenize_bytes(tmp_path, "a/x.json", output="later")
    result = tokenize_bytes(tmp_path, *wanted.values(), output="later")
    assert "remove later/x.bin" in result.stderr

    tokenize_bytes(tmp_path, *wanted.values())
    assert texts_in(tmp_path / "out") == wanted
    other_spellings = [os.path.relpath(tmp_path / path, tmp_path / "a") for path in reversed(wanted.values())]
    tokenize_bytes(tmp_path / "a", *other_spellings, output="../again")
    assert outputs_in(tmp_path / "again") == outputs_in(tmp_path / "out")


def test_a_later_command_does_not_overwrite_a_namesake(tmp_path):
    write_files(tmp_path, {"en/x.json": json_lines(["en"]), "de/x.json": json_lines(["de"])})
    write_files(tmp_path, {"copy/x.json": json_lines(["en"])})
    tokenize_bytes(tmp_path, "en/x.json")
    tokenize_bytes(tmp_path, "copy/x.json", "--dtype=uint32")
    assert "copy/x.json, and de/x.json would overwrite" in tokenize_bytes(tmp_path, "de/x.json", status=2).stderr
    assert texts_in(tmp_path / "out") == {"x": "en"}
    tokenize_bytes(tmp_path, "de/x.json", "--force")
    assert texts_in(tmp_path / "out") == {"x": "de"}
    (tmp_path / "de/x.json").unlink()
    assert "de/x.json, and en/x.json would overwrite" in tokenize_bytes(tmp_path, "en/x.json", status=2).stderr
    assert "and a pipe would" in tokenize_bytes(tmp_path, "--stdin_name=x", "-", input="a", status=2).stderr
    assert texts_in(tmp_path / "out") == {"x": "de"}


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd_frame])
def test_pipes_give_the_bytes_of_files(tmp_path, pack):
    (tmp_path / "x").write_bytes(pack(json_lines(many_texts(1, 1500))))
    os.mkfifo(tmp_path / "named")
    tokenize_bytes(tmp_path, "x", output="file")
    for feed, arguments in [
        ('dd if=x bs=1001 status=none | "$@"', ["--stdin_name", "x", "-"]),
        ('"$@" <x', []),
        ('cat x >named & "$@"', ["named"]),
    ]:
        tokenize_bytes(tmp_path, *arguments, prefix=["sh", "-c", feed, "sh"])
    assert len(outputs_in(tmp_path / "out")) == 6
    for name in ("x", "stdin", "named"):
        assert (tmp_path / f"out/{name}.bin").read_bytes() == (tmp_path / "file/x.bin").read_bytes()
        with h5py.File(tmp_path / f"out/{name}.h5") as index, h5py.File(tmp_path / "file/x.h5") as wanted:
            assert dict(index.attrs) == dict(wanted.attrs) | {"input_path": b"-"}
            assert all(index[array][:].tobytes() == wanted[array][:].tobytes() for array in wanted)


def test_progress_and_the_summary(tmp_path):
    (tmp_path / "x.json").write_bytes(json_lines(["a" * 999] * 1000))
    slowly = ["sh", "-c", '(head -c 500 x.json; sleep 3; tail -c +501 x.json) | "$@"', "sh"]
    result = tokenize_bytes(tmp_path, "-", prefix=slowly)
    assert result.stdout.startswith("out: 1 file, 1000 documents, 1000000 tokens (uint16), from 975.6 KiB of text in ")
    assert "100%  1.00K documents  1.00M tokens" in result.stderr.splitlines()[-1]


def test_a_file_size_limit_leaves_nothing(tmp_path):
    (tmp_path / "x.json").write_bytes(json_lines(many_texts(1, 3000)))
    limited = ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh"]
    arguments = ["--tokenizer=bytes", "--output=out", "--skip_bad", "--threads=3", "x.json"]
    result = run("lm-tokenize", *arguments, cwd=tmp_path, prefix=limited, status=1)
    assert "out/x.bin: cannot write" in result.stderr and not outputs_in(tmp_path / "out")
