"""The ids of real tokenizers against those of Hugging Face's library."""

import gzip
import json
import logging
import random

import pytest
from support.programs import FULL, full_only, run
from support.sampling import sample
from support.tokenizer_checks import (
    assert_same,
    compare_both_ways,
    compare_ids,
    random_texts,
    reference,
    save,
)
from support.tokenizing import json_lines, read_documents, tokenize
from support.unicode_table import CHARACTERS
from transformers import AutoTokenizer

NAMES = ["t5", "gpt2", "mistral_v1", "qwen2", "gpt_neox", "olmo2_dolma2", "smollm2"]


def document_ids(folder, texts, end_token):
    tokenizer = reference(folder)
    end = tokenizer.token_to_id(end_token)
    return [row.ids if row.ids[-1:] == [end] else [*row.ids, end] for row in tokenizer.encode_batch_fast(texts)]


@pytest.fixture(params=NAMES)
def folder(request, shared):
    return shared / "tokenizers" / request.param


@pytest.fixture
def t5(shared):
    return shared / "tokenizers" / "t5"


def test_c4_code_emoji_and_other_languages(shared, folder, tmp_path):
    paths = sorted((shared / "data" / "c4").glob("*.json.gz"))
    lines = [line for path in paths for line in gzip.decompress(path.read_bytes()).splitlines()]
    others = [path.read_text("utf-8") for path in sorted((shared / "data" / "text").glob("*.txt"))]
    assert (len(lines), len(others)) == (5944, 3)
    texts = [json.loads(line)["text"] for line in sample(lines, 20)] + [t if FULL else t[-60_000:] for t in others]
    end_token = "</s>" if folder.name in ("t5", "mistral_v1") else "<|endoftext|>"
    (tmp_path / "input.json.gz").write_bytes(gzip.compress(json_lines(texts), 1))
    run(
        "lm-tokenize", "--tokenizer", folder, "--eos_token", end_token, "--output", tmp_path, tmp_path / "input.json.gz"
    )
    assert_same(read_documents(tmp_path / "input.bin"), document_ids(folder, texts, end_token), texts)


def test_every_code_point(folder):
    """Its neighbours show whether it is a letter, a number, a space or none of these."""
    for form in ["a{} 1{}", ".{} {}\n"] if FULL else ["a{} 1{}"]:
        words = [form.format(character, character) for character in sample(CHARACTERS, 37)]
        tokenizer = reference(folder)
        for first in range(0, len(words), 1 << 17):
            texts = ["".join(words[i : i + 32]) for i in range(first, min(first + (1 << 17), len(words)), 32)]
            compare_ids(folder, texts, tokenizer=tokenizer)


def test_random_text_both_ways(folder):
    compare_both_ways(folder, random_texts(1, 50_000 if FULL else 3000))


def test_grapheme_clusters(t5):
    """U+00AA is mapped, so it swallows whatever joins its cluster; and so does any mapped character before U+0300."""
    characters = CHARACTERS if FULL else CHARACTERS[:0x3400]
    words = [f"\xaa{character} {character}\u0300 {character}\xaa " for character in characters]
    compare_ids(t5, ["".join(words[i : i + 16]) for i in range(0, len(words), 16)])


def test_long_words_and_runs(folder):
    letters = "".join(random.Random(2).choices("etaoinshr", k=10_000_000 if FULL else 50_000))
    units = ["a", " ", "\n", "0", "^", "<", "-", "\u0301\u0323", "\u6f22", " \n"]
    tokenizer = reference(folder)
    compare_ids(folder, [letters], tokenizer=tokenizer)
    for units_at_once in [[unit] for unit in units] if FULL else [units]:
        compare_ids(folder, [unit * (1_000_000 if FULL else 10_000) for unit in units_at_once], tokenizer=tokenizer)


@pytest.mark.parametrize("name", sample(NAMES, 3, 1))
def test_saving_again_changes_no_id(shared, tmp_path, name):
    """The library writes today's spellings, and here truncation and padding too."""
    tokenizer = reference(shared / "tokenizers" / name)
    texts = random_texts(8, 300)
    wanted = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert compare_ids(tmp_path, texts) == wanted


def test_t5_as_transformers_saves_it(t5, tmp_path):
    AutoTokenizer.from_pretrained(t5).save_pretrained(tmp_path)
    compare_both_ways(tmp_path, random_texts(9, 1000))


def test_the_old_form_of_llama_2(shared, tmp_path):
    spec = json.loads((shared / "tokenizers" / "mistral_v1" / "tokenizer.json").read_text("utf-8"))
    steps = [{"type": "Prepend", "prepend": "\u2581"}, spec["decoder"]["decoders"][0] | {"content": "\u2581"}]
    steps[1]["pattern"] = {"String": " "}
    spec.update(normalizer={"type": "Sequence", "normalizers": steps}, pre_tokenizer=None)
    for token in spec["added_tokens"][1:]:
        token["normalized"] = True
    compare_both_ways(save(tmp_path, spec), random_texts(10, 3000))


@full_only
def test_llama_3s_whole_words(shared, tmp_path):
    spec = json.loads((shared / "tokenizers" / "olmo2_dolma2" / "tokenizer.json").read_text("utf-8"))
    spec["model"].update(ignore_merges=True, merges=spec["model"]["merges"][:20_000])
    compare_ids(save(tmp_path, spec), [(shared / "data" / "text" / "code.txt").read_text("utf-8")])


def test_the_byte_tokenizer_equals_its_export(tmp_path):
    run("save_tokenizer", "bytes", tmp_path)
    texts = [*random_texts(5, 2000), "".join(CHARACTERS[::61]), "".join(CHARACTERS[:256])]
    wanted = document_ids(tmp_path, texts, "<|endoftext|>")
    assert wanted[-1] == [*texts[-1].encode(), 256]
    assert_same(tokenize(tmp_path, "bytes", json_lines(texts)), wanted, texts)

    tokenizer = reference(tmp_path)
    assert [tokenizer.decode(tokenizer.encode(text).ids, skip_special_tokens=False) for text in texts] == texts
    (tmp_path / "tokenizer_config.json").unlink()
    assert_same(tokenize(tmp_path, tmp_path / "tokenizer.json", json_lines(texts)), wanted, texts)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_same(tokenize(tmp_path, tmp_path, json_lines(texts), "--eos_token", "<|endoftext|>"), wanted, texts)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "end"), [("bytes", 256), ("t5", 1), ("gpt2", 50256), ("mistral_v1", 2), ("qwen2", 151643)]
)
def test_transformers_runs_the_saved_files_as_they_are(request, tmp_path, caplog, monkeypatch, name, end):
    source = name if name == "bytes" else request.getfixturevalue("shared") / "tokenizers" / name
    run("save_tokenizer", source, tmp_path)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    texts = random_texts(6, 200)
    encoded = loaded(texts)
    assert_same(encoded["input_ids"], [row.ids for row in reference(tmp_path).encode_batch(texts)], texts)
    assert loaded.eos_token_id == end and "token_type_ids" not in encoded
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
