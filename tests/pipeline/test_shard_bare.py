"""llm.c's and Argonne's .bin files in lm-shard and lm-train, and ours in readers that make the checks of theirs."""

import json
import shutil
from itertools import chain

import h5py
import numpy as np
import pytest
from support.programs import refused, run
from support.small_run import metrics
from support.token_files import END, contents, read_ids, read_shard, shard, texts, tokenize, write_bare

TEXTS = texts("t", 120)
BODIES = [list(text.encode()) for text in TEXTS]


def read_as_llm_c(path, magic=20240520, version=1, dtype="<u2"):
    """The defaults are its C loader's. Its Llama 3 trainer makes the same checks with other values."""
    words = np.fromfile(path, "<i4", 256)
    assert (words[0], words[1]) == (magic, version) and words[2] > 0
    assert path.stat().st_size == 1024 + int(words[2]) * np.dtype(dtype).itemsize
    return np.fromfile(path, dtype, offset=1024)


def read_as_argonne(path):
    assert np.fromfile(path, "<i4", 256)[0] == 20240801
    return np.memmap(path, "<u4", "r", offset=1024)


def cut_into_files(folder, documents, flavour, size=4000):
    """Wherever the size falls, as llm.c does."""
    tokens = list(chain.from_iterable(documents))
    starts = range(0, len(tokens), size)
    return [write_bare(folder / f"part_{at // size:06}.bin", tokens[at : at + size], flavour) for at in starts]


def documents_of(path):
    return [document.tolist() for document in read_ids(path)[0]]


@pytest.mark.parametrize(
    ("flavour", "option", "before", "after"),
    [
        ("gpt2", "--bos_token_id=50256", [50256], []),
        ("llama3", "--bos_token_id=128000", [128000], []),
        ("argonne", "--eos_token_id=151643", [], [151643]),
        ("gpt2", "--tokenizer=bytes", [END], []),
        ("argonne", "--tokenizer=bytes", [], [END]),
    ],
)
def test_documents_are_found_across_files(tmp_path, flavour, option, before, after):
    documents = [before + body + after for body in [*BODIES, [], [], BODIES[0]]]
    files = cut_into_files(tmp_path, documents, flavour)
    files.insert(1, write_bare(tmp_path / "empty.bin", [], flavour))
    output = tmp_path / "out" / "train.h5"
    log = run("lm-shard", "--output", output, option, *files).stderr
    assert sorted(documents_of(output)) == sorted(documents) != documents_of(output)
    assert "found 123 documents" in log and f"at their {'start' if before else 'end'}" in log
    with h5py.File(output) as index:
        assert ("tokenizer" in index) == ("tokenizer" in option) and index.attrs["text_bytes"] == 0
    shown = run("lm-shard", "show", "--ids", option, tmp_path / "part_*.bin", 100).stdout
    assert list(map(int, shown.split())) == documents[100]


@pytest.mark.parametrize(
    ("option", "wanted"),
    [("--bos_token_id=9", [[1, 2], [9, 3], [9, 4]]), ("--eos_token_id=9", [[1, 2, 9], [3, 9], [4]])],
)
def test_a_piece_of_a_document_at_either_end_is_kept(tmp_path, option, wanted):
    shard("--output", tmp_path / "x.h5", "--shuffle=false", option, write_bare(tmp_path / "a.bin", [1, 2, 9, 3, 9, 4]))
    assert documents_of(tmp_path / "x.h5") == wanted


def test_a_tokenizers_start_token_serves_where_its_end_token_is_rare(shared, tmp_path):
    documents = [[1, 500, 600], [1, 700, 2, 800], [1, 900]]
    bare = write_bare(tmp_path / "a.bin", [5, *chain.from_iterable(documents)])
    shard("--output", tmp_path / "x.h5", "--shuffle=false", "--tokenizer", shared / "tokenizers/mistral_v1", bare)
    assert documents_of(tmp_path / "x.h5") == [[5], *documents]


def test_bare_and_indexed_files_mix_only_under_one_named_tokenizer(tmp_path):
    indexed, bare = tokenize(tmp_path / "a.bin", TEXTS), write_bare(tmp_path / "b.bin", [7, END, 8, END], "argonne")
    output = ["--output", tmp_path / "out" / "x.h5"]
    for arguments, saying in [
        ([bare], ["b.bin", "--tokenizer, --eos_token_id or --bos_token_id"]),
        (["--eos_token_id", END, indexed, bare], ["b.bin: names no tokenizer", "a.bin"]),
        (["--tokenizer", "bytes", "--eos_token", "!", indexed, bare], ["a.bin: its tokenizer is", "that of bytes"]),
        (["--eos_token_id", 50256, bare], ["b.bin", "50256", "never occurs"]),
        (["--eos_token_id", 1, "--bos_token_id", 2, bare], ["give one of them"]),
        (["--tokenizer", "bytes", write_bare(tmp_path / "c.bin", [257, END])], ["c.bin", "id 257", "highest is 256"]),
        (["--eos_token_id", 1, write_bare(tmp_path / "d.bin", [1 << 31, 1], "argonne")], ["d.bin", "id 2147483648"]),
    ]:
        refused("lm-shard", *output, *arguments, saying=saying)
        assert not (tmp_path / "out").exists()
    shard(*output, "--tokenizer", "bytes", "--shuffle=false", indexed, bare)
    assert documents_of(output[1]) == [[*body, END] for body in BODIES] + [[7, END], [8, END]]


@pytest.mark.parametrize("highest", [65535, 65536, 128255])
def test_no_id_wraps_round(tmp_path, highest):
    tokens = [1] * 100 + [highest, 0]
    arguments = ["--output", tmp_path / "x.h5", "--eos_token_id", 0, write_bare(tmp_path / "a.bin", tokens, "llama3")]
    if highest > 65535:
        refused("lm-shard", "--dtype", "uint16", *arguments, saying=[highest, "--dtype uint32"])
        assert set(contents(tmp_path)) == {"a.bin"}
    shard("--dtype", "auto" if highest > 65535 else "uint16", *arguments)
    [stored] = read_ids(tmp_path / "x.h5")[1]
    assert stored.tolist() == tokens and stored.itemsize == (4 if highest > 65535 else 2)


def test_their_readers_take_our_files(tmp_path):
    source = tokenize(tmp_path / "a.bin", TEXTS)
    wanted = [token for body in BODIES for token in [*body, END]]
    shard("--output", tmp_path / "narrow.h5", "--shuffle=false", "--shard_tokens", 5000, source)
    shard("--output", tmp_path / "wide.h5", "--shuffle=false", "--dtype", "uint32", source)
    assert read_as_llm_c(source).tolist() == wanted
    assert np.concatenate([read_as_llm_c(path) for path in sorted(tmp_path.glob("narrow-*.bin"))]).tolist() == wanted
    assert read_as_llm_c(tmp_path / "wide-00000.bin", 20240801, 7, "<u4").tolist() == wanted
    assert read_as_argonne(tmp_path / "wide-00000.bin").tolist() == wanted


def test_training_takes_their_files_as_it_takes_ours(small, tmp_path):
    tokens = read_shard(small.tokens).tolist()
    cut_into_files(tmp_path, [tokens], "gpt2", 1000)
    shard("--output", tmp_path / "again.h5", "--eos_token_id", END, tmp_path / "part_*.bin")
    for layout, ours, theirs in [
        ("stream", small.tokens, [write_bare(tmp_path / "all.bin", tokens, "argonne"), tmp_path / "part_*.bin"]),
        ("pad", small.dataset, [tmp_path / "again.h5"]),
    ]:
        results = []
        for path in [ours, *theirs]:
            small.train(tmp_path / "run", data_path=path, layout=layout, num_training_steps=3)
            results.append(metrics(tmp_path / "run"))
            shutil.rmtree(tmp_path / "run")
        assert len(results[0]) == 3 and all(result == results[0] for result in results)
    small.refuse(tmp_path / "run", ["no bare .bin", "lm-shard"], data_path=small.tokens.with_name("*.bin"))


def test_the_data_hash_of_a_pattern_follows_every_file(tmp_path):
    def data_hash():
        return json.loads(run("lm-shard", "info", "--json", tmp_path / "part_*.bin").stdout)["data_hash"]

    hashes = {
        cut_into_files(tmp_path, [tokens], "gpt2", 2) and data_hash() for tokens in ([1, 2, 3], [9, 2, 3], [1, 2, 9])
    }
    assert len(hashes) == 3
