"""Folders with only vocab.json and merges.txt, or only a SentencePiece model, give transformers 5's ids."""

import gzip
import io
import json
import shutil
from itertools import islice

import pytest
import sentencepiece
from support.programs import refused, run
from support.small_tokenizers import BYTES, END, SIZE, save_tokenizer
from support.tokenizer_checks import FRAGMENTS, added, assert_same, ours, random_texts
from transformers import AutoTokenizer

# Runs of one character have several segmentations with the same score.
TIES = [start + letter * count for letter in "abeglost013.-_*!" for count in range(2, 14) for start in ("", "a")]
HARD = [" ".join(TIES), *random_texts(5, 150, [*FRAGMENTS, *["<call>", " <call> ", "<sep>", "<mask>", "[PAD]"] * 4])]
T5_IDS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
SYMBOLS = {"user_defined_symbols": ["<call>"], "control_symbols": ["<sep>"]}
RAW = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
TRAINING = {
    "llama": ("tokenizer.model", {"model_type": "bpe", "split_digits": True, **RAW, **SYMBOLS}),
    "t5": ("spiece.model", T5_IDS | SYMBOLS),
    "unigram": ("tokenizer.model", {}),
    "bpe": ("tokenizer.model", {"model_type": "bpe"}),
}


@pytest.fixture(scope="module")
def texts(shared, c4_file):
    with gzip.open(c4_file) as lines:
        documents = [json.loads(line)["text"] for line in islice(lines, 60)]
    return [*documents, *(path.read_text()[:20000] for path in sorted((shared / "data/text").iterdir())), *HARD]


@pytest.fixture(scope="module")
def files(texts):
    """Each kind of folder has its files here, by name."""
    merges = "".join(f"{left} {right}\n" for left, right in BYTES["merges"])
    kinds = {"bytes": {"vocab.json": json.dumps(BYTES["vocab"]).encode(), "merges.txt": merges.encode()}}
    for kind, (name, options) in TRAINING.items():
        model, lines = io.BytesIO(), "\n".join([*texts[:30], *TIES[::3]]).splitlines()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=model, vocab_size=900, num_threads=1, minloglevel=2, **options
        )
        kinds[kind] = {name: model.getvalue()}
    return kinds


def make(folder, contents, **json_files):
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    for name, content in json_files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def named(name, **settings):
    return {"tokenizer_config": {"tokenizer_class": name, **settings}}


def of_type(model_type, **keys):
    return {"config": {"model_type": model_type, **keys}}


def decoder(*tokens):
    return {str(token.pop("id")): token for token in tokens}


def flagged(content):
    return {"__type": "AddedToken", "content": content, "normalized": True, "lstrip": True}


SENTINELS = [f"<extra_id_{i}>" for i in range(11)]
LLAMA_SPECIALS = [added(i, text, special=True) for i, text in enumerate(["<unk>", "<s>", "</s>"])]
CASES = {
    "gpt2 by its class": ("bytes", named("GPT2Tokenizer", add_prefix_space=True, add_bos_token=True)),
    "gpt2 by its type": ("bytes", of_type("gpt2")),
    "opt": ("bytes", of_type("opt") | {"special_tokens_map": {"eos_token": "</s>", "pad_token": "[PAD]"}}),
    "phi": ("bytes", named("CodeGenTokenizer") | {"added_tokens": {"<call>": 901, "  ": 900}}),
    "neox": ("bytes", named("GPTNeoXTokenizerFast", add_eos_token=True)),
    "roberta": ("bytes", of_type("roberta")),
    "bart": ("bytes", named("BartTokenizer", add_prefix_space=True, mask_token=flagged("<mask>"))),
    "qwen2": ("bytes", named("Qwen2Tokenizer", added_tokens_decoder=decoder(added(7, END), added(8, "<call>")))),
    "a qwen2 model's class": ("bytes", named("GPT2Tokenizer") | of_type("qwen2")),
    "llama": ("llama", named("LlamaTokenizer")),
    "llama 2": ("llama", named("LlamaTokenizer", add_bos_token=True, bos_token=flagged("<s>")) | of_type("llama")),
    "llama's legacy": ("llama", named("LlamaTokenizerFast", legacy=True, add_bos_token=True, add_eos_token=True)),
    "llama without a prefix": ("llama", named("LlamaTokenizer", add_prefix_space=False, additional_special_tokens=[])),
    "llama's added tokens": ("llama", named("LlamaTokenizer", pad_token="[PAD]") | {"added_tokens": {"[new]": 900}}),
    "llama's map": ("llama", named("LlamaTokenizer") | {"special_tokens_map": {"additional_special_tokens": ["the"]}}),
    "llama without bytes": ("bpe", named("LlamaTokenizer")),
    "code llama": ("llama", named("CodeLlamaTokenizer")),
    "mistral": (
        "llama",
        named("LlamaTokenizer", add_bos_token=True, added_tokens_decoder=decoder(*LLAMA_SPECIALS, added(3, "[PAD]")))
        | of_type("mistral"),
    ),
    "t5 by its type": ("t5", of_type("t5")),
    "t5's own list": ("t5", named("T5Tokenizer", extra_ids=11, additional_special_tokens=SENTINELS, legacy=False)),
    "t5 without sentinels": ("t5", named("T5TokenizerFast", extra_ids=0) | {"added_tokens": {"[new]": 900}}),
    "a bare unigram": ("unigram", {}),
    "a bare bpe": ("bpe", {}),
}


def assert_agree(folder, reference, texts):
    ids = reference(texts)["input_ids"]
    assert_same(ours(folder, "parse", texts), ids, texts)
    assert_same(ours(folder, "decode", ids), reference.backend_tokenizer.decode_batch(ids, False), texts)


@pytest.mark.parametrize("case", CASES)
def test_the_ids_are_transformers_and_outlast_saving(case, files, texts, tmp_path):
    kind, json_files = CASES[case]
    source, saved = make(tmp_path / "source", files[kind], **json_files), make(tmp_path / "saved", {})
    reference = AutoTokenizer.from_pretrained(source)
    assert_agree(source, reference, texts)
    run("save_tokenizer", source, saved)
    assert_agree(saved, reference, HARD)
    again = AutoTokenizer.from_pretrained(saved)
    assert_same(again(HARD)["input_ids"], reference(HARD)["input_ids"], HARD)
    assert (again.eos_token, len(again)) == (reference.eos_token, len(reference))


def test_gpt2s_own_vocabulary(shared, texts, tmp_path):
    model = json.loads((shared / "tokenizers/gpt2/tokenizer.json").read_text())["model"]
    lines = ["#version: 0.2", *(merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"])]
    make(tmp_path, {"merges.txt": "\r\n".join(lines).encode("utf-8-sig")}, vocab=model["vocab"])
    assert ours(tmp_path, "parse", texts) == ours(shared / "tokenizers/gpt2", "parse", texts)


@pytest.mark.parametrize("ending", [b"\r", b" \n\t\n"])
def test_merges_with_other_line_endings(ending, files, tmp_path):
    wanted = ours(make(tmp_path, files["bytes"]), "parse", HARD)
    make(tmp_path, {"merges.txt": b"#version: 0.2" + ending + files["bytes"]["merges.txt"].replace(b"\n", ending)})
    assert ours(tmp_path, "parse", HARD) == wanted


def test_a_file_can_be_named_and_tokenizer_json_comes_first(files, tmp_path):
    alone = make(tmp_path / "alone", files["t5"], **of_type("t5"))
    both = save_tokenizer(tmp_path / "both", "t5", {"tokenizer_class": "T5Tokenizer"})
    before = ours(both, "parse", HARD)
    shutil.copy(alone / "spiece.model", both)
    assert ours(both / "spiece.model", "parse", HARD) == ours(alone, "parse", HARD) != before
    assert ours(both, "parse", HARD) == before
    shutil.copy(both / "tokenizer.json", both / "vocab.json")
    assert ours(both / "vocab.json", "parse", HARD) == before


def end_token(folder):
    saved = make(folder / "saved", {})
    run("save_tokenizer", folder, saved)
    config = json.loads((saved / "tokenizer_config.json").read_text())
    return config.get("lmsuite_document_end", config.get("eos_token"))


@pytest.mark.parametrize(
    ("stated", "wanted"), [(SIZE, END), ([SIZE, 0], END), (0, "!"), (10**6, None), (None, None), ("0", None)]
)
def test_an_end_token_that_config_json_names_by_id(stated, wanted, tmp_path):
    save_tokenizer(tmp_path, "gpt2", config={"eos_token_id": stated})
    assert end_token(tmp_path) == END
    (tmp_path / "tokenizer_config.json").unlink()
    assert end_token(tmp_path) == wanted


def test_config_jsons_id_beats_a_default_of_the_class(files, tmp_path):
    assert end_token(make(tmp_path, files["bytes"], **of_type("gpt2", eos_token_id=0))) == "!"


@pytest.mark.parametrize(
    ("kind", "name", "change", "saying"),
    [
        ("bytes", "merges.txt", lambda text: text + b"t x\n", "line 8"),
        ("bytes", "merges.txt", lambda text: b"t h e\n", "line 1"),
        ("bytes", "merges.txt", lambda text: b"", "is empty"),
        ("bytes", "merges.txt", None, "is missing"),
        ("bytes", "vocab.json", lambda text: text[:-9], "not valid JSON"),
        ("bytes", "vocab.json", lambda text: b'{"a": "b"}', "'a' has no valid id"),
        ("bytes", "vocab.json", lambda text: b'{"a</w>": 0}', "not a byte-level"),
        ("llama", "tokenizer.model", lambda text: text[:5000], "not a whole SentencePiece model"),
        ("llama", "tokenizer.model", lambda text: text[:16], "not a whole SentencePiece model"),
        ("llama", "tokenizer.model", lambda text: b"IQ== 0\nIg== 1\n", "name a tokenizer.json"),
        ("llama", "tokenizer.model", lambda text: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("llama", "tokenizer.model", lambda text: text.replace(b"<call>", b"<\xffall>"), "not UTF-8"),
        ("llama", "tokenizer.model", lambda text: text.replace(b"<call>", b"<0x41>"), "a piece twice"),
    ],
)
def test_a_damaged_file_is_named(kind, name, change, saying, files, tmp_path):
    path = make(tmp_path, files[kind], **named("LlamaTokenizer" if kind == "llama" else "GPT2Tokenizer")) / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    refused("lm-tokenize", "encode", "--tokenizer", tmp_path, "a", saying=[path, saying])


@pytest.mark.parametrize(
    ("kind", "json_files", "saying"),
    [
        ("unigram", named("XLMRobertaTokenizer"), "XLMRobertaTokenizer"),
        ("llama", of_type("gemma2"), "model_type gemma2"),
        ("bytes", named("LlamaTokenizer"), "LlamaTokenizer"),
        ("bytes", of_type("clip"), "model_type clip"),
    ],
)
def test_a_class_with_other_rules_is_refused(kind, json_files, saying, files, tmp_path):
    make(tmp_path, files[kind], **json_files)
    refused("lm-tokenize", "encode", "--tokenizer", tmp_path, "a", saying=[saying, "tokenizer_class"])
