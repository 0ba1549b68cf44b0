"""The files beside a tokenizer.json give the ids that they give in transformers 5, here and in what we save."""

import json

import pytest
from support.programs import refused, run
from support.small_tokenizers import END, SIZE, T5, save_tokenizer
from support.tokenizer_checks import (
    FRAGMENTS,
    added,
    assert_same,
    byte_level,
    metaspace,
    ours,
    random_texts,
    sequence,
    split,
)
from transformers import AutoTokenizer

TEXTS = [
    "the thing",
    " the",
    "in\u2581<PRE> the \u2581<EOT> ",
    *random_texts(3, 150, [*FRAGMENTS, *["<call>", " <call> ", "[PAD]", "<img>", "the"] * 4]),
]


def decoder(*tokens):
    """A token's id is the key."""
    return {"added_tokens_decoder": {str(token.pop("id")): token for token in tokens}}


def named(name, **settings):
    return {"tokenizer_class": name, **settings}


FLAN_T5 = T5 | {"pre_tokenizer": metaspace("always", True)}
FLAN_T5["normalizer"] = sequence("normalizers", {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})

CASES = {
    "a new token": ("gpt2", decoder(added(SIZE + 2, "<call>", special=True)), {}),
    "ids give only an order": ("gpt2", decoder(added(1000, "<call>"), added(999, "<img>", normalized=True)), {}),
    "other flags": ("gpt2", decoder(added(SIZE, END, special=True, lstrip=True, rstrip=True)), {}),
    "a piece becomes a token": ("llama2", decoder(added(5, "the", single_word=True)), {}),
    "an end token that only the decoder has": ("gpt2", decoder(added(900, "<call>")) | {"eos_token": "<call>"}, {}),
    "a class knows only the decoder": ("gpt2", named("GPT2Tokenizer") | decoder(added(SIZE + 2, "<call>")), {}),
    "roles": ("gpt2", {"pad_token": "[PAD]", "bos_token": "the", "mask_token": "<call>", "image_token": "<img>"}, {}),
    "a role with flags": ("gpt2", {"mask_token": {"__type": "AddedToken", "content": "<call>", "lstrip": True}}, {}),
    "the older list": ("t5", {"additional_special_tokens": ["<call>", "<img>"]}, {}),
    "the newer list": ("gpt2", {"extra_special_tokens": ["<img>"], "additional_special_tokens": ["<call>"]}, {}),
    "named extras": ("gpt2", {"extra_special_tokens": {"image_token": "<img>"}}, {}),
    "the map": ("gpt2", {}, {"special_tokens_map": {"pad_token": "[PAD]", "additional_special_tokens": ["<img>"]}}),
    "the map beside a decoder": ("gpt2", decoder(), {"special_tokens_map": {"pad_token": "the"}}),
    "added_tokens.json": ("llama2", {"pad_token": "[PAD]"}, {"added_tokens": {"<call>": 901, "[PAD]": 900}}),
    "split specials": ("gpt2", {"split_special_tokens": True}, {}),
    "gpt2 with a prefix": ("gpt2", named("GPT2Tokenizer", add_prefix_space=True), {}),
    "gpt2 drops other steps": ("qwen2", named("GPT2TokenizerFast", add_prefix_space=True), {}),
    "neox with a prefix": ("gpt2", named("GPTNeoXTokenizer", add_prefix_space=True), {}),
    "qwen2 with a prefix": ("qwen2", named("Qwen2Tokenizer", add_prefix_space=True), {}),
    "a qwen2 model's class": ("qwen2", {"add_prefix_space": True}, {"config": {"model_type": "qwen2"}}),
    "a prefix that no class reads": ("gpt2", {"add_prefix_space": True}, {}),
    "llama": ("llama2", named("LlamaTokenizer"), {}),
    "llama's legacy": ("llama2", named("LlamaTokenizerFast", legacy=True), {}),
    "llama without a prefix": ("llama2", named("LlamaTokenizer", add_prefix_space=False), {}),
    "a mistral model's class": ("llama2", named("LlamaTokenizer"), {"config": {"model_type": "mistral"}}),
    "an olmo2 model's class": (
        "gpt2",
        named("GPT2Tokenizer", add_prefix_space=True),
        {"config": {"model_type": "olmo2"}},
    ),
    "a qwen3 model without a class": ("qwen2", named(None, add_prefix_space=True), {"config": {"model_type": "qwen3"}}),
    "a qwen3 model's own class": ("qwen2", {"add_prefix_space": True}, {"config": {"model_type": "qwen3"}}),
    "switches that 5 ignores": ("llama2", named("LlamaTokenizer", add_bos_token=False, add_eos_token=True), {}),
    "code llama": ("llama2", named("CodeLlamaTokenizer", legacy=True, pad_token="[PAD]"), {}),
    "code llama without a prefix": ("llama2", named("CodeLlamaTokenizerFast", add_prefix_space=False), {}),
    "flan-t5's steps": ("t5", named("T5Tokenizer", extra_ids=2), {"tokenizer": FLAN_T5}),
    "t5's sentinels": ("t5", named("T5Tokenizer", extra_ids=2, add_prefix_space=False), {}),
}


def assert_agree(folder, reference):
    ids = reference(TEXTS)["input_ids"]
    assert_same(ours(folder, "parse", TEXTS), ids, TEXTS)
    assert_same(ours(folder, "decode", ids), reference.batch_decode(ids), TEXTS)


@pytest.mark.parametrize("case", CASES)
def test_the_ids_are_transformers_and_outlast_saving(case, tmp_path):
    kind, settings, files = CASES[case]
    source, saved = save_tokenizer(tmp_path / "source", kind, settings, **files), tmp_path / "saved"
    reference = AutoTokenizer.from_pretrained(source)
    assert_agree(source, reference)
    saved.mkdir()
    run("save_tokenizer", source, saved)
    assert_agree(saved, reference)
    assert_agree(source, AutoTokenizer.from_pretrained(saved))


def test_mistrals_pattern_is_fixed_on_request(tmp_path):
    folder = save_tokenizer(tmp_path, "qwen2", {"fix_mistral_regex": True}, config={"model_type": "mistral"})
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["pre_tokenizer"] = sequence("pretokenizers", split(r"."), byte_level(use_regex=False))
    spec["model"]["vocab"] |= {f"filler{i}": i for i in range(SIZE, 100_001)}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    reference = AutoTokenizer.from_pretrained(folder)
    assert reference.tokenize("the") == ["the"]
    assert_agree(folder, reference)


def test_a_class_alone_keeps_a_byte_level_files_own_pattern(tmp_path):
    plain, with_class = (save_tokenizer(tmp_path / name, "qwen2", named(name)) for name in ("None", "GPT2Tokenizer"))
    assert ours(with_class, "parse", TEXTS) == ours(plain, "parse", TEXTS)


@pytest.mark.parametrize(
    ("settings", "saying"),
    [
        (named("RobertaTokenizer", add_prefix_space=True), "add_prefix_space"),
        ({"added_tokens_decoder": ["<call>"]}, "added_tokens_decoder"),
        ({"added_tokens_decoder": {"first": {"content": "<call>"}}}, "'first'"),
        ({"added_tokens_decoder": {"300": "<call>"}}, "'300'"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(settings, saying, tmp_path):
    save_tokenizer(tmp_path, "gpt2", settings)
    refused("lm-tokenize", "encode", "--tokenizer", tmp_path, "a", saying=[tmp_path / "tokenizer_config.json", saying])
