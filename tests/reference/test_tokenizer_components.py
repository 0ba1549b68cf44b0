"""Small tokenizers, put together at random from all the components, against Hugging Face's library."""

import base64
import json
import random

import numpy as np
import pytest
from support.programs import FULL, refused
from support.tokenizer_checks import (
    FRAGMENTS,
    MARK,
    added,
    byte_level,
    compare_both_ways,
    compare_ids,
    compare_texts,
    metaspace,
    ours,
    random_texts,
    reference,
    save,
    sequence,
    showing_pieces,
    split,
)
from support.unicode_table import cluster_map
from tokenizers import Tokenizer, implementations

SPECIALS = ["<unk>", "<s>", "</s>"]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]


def replace(kind, pattern, content):
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def draw_normalizers(draw):
    choices = [
        *({"type": kind} for kind in ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt"]),
        {"type": "Strip", "strip_left": draw.random() < 0.5, "strip_right": draw.random() < 0.5},
        replace("String", " ", MARK),
        replace("String", "...", "."),
        replace("Regex", " {2,}", " "),
        replace("Regex", r"[\x00-\x08]", ""),
    ]
    steps = draw.sample(choices, draw.choice([0, 0, 1, 1, 2, 3]))
    return steps + [{"type": "Prepend", "prepend": MARK}] * (draw.random() < 0.2)


def draw_pre_tokenizers(draw, after_normalizer):
    cutting = [
        {"type": "WhitespaceSplit"},
        {"type": "Whitespace"},
        {"type": "Digits", "individual_digits": draw.random() < 0.5},
        {"type": "Punctuation", "behavior": draw.choice(BEHAVIORS)},
        {"type": "CharDelimiterSplit", "delimiter": "-"},
        {"type": "Split", "pattern": {"String": " "}, "behavior": draw.choice(BEHAVIORS), "invert": False},
        split("[0-9][0-9][0-9]", draw.choice(BEHAVIORS)),
    ]
    before = draw.sample(cutting, draw.choice([0, 0, 1, 2]))
    schemes = ["always", "never"] + ["first"] * 2 * (not before or not after_normalizer)
    altering = [
        [],
        [metaspace(draw.choice(schemes), draw.random() < 0.5)],
        [byte_level(draw.random() < 0.3, draw.random() < 0.7)],
    ]
    return before + draw.choice(altering) + draw.sample(cutting, draw.choice([0, 0, 0, 1]))


def words_of(spec, texts):
    tokenizer = Tokenizer.from_str(json.dumps({**spec, "model": {"type": "BPE", "vocab": {}, "merges": []}}))
    normalized = map(tokenizer.normalizer.normalize_str, texts)
    return [word for text in normalized for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text) if word]


def draw_model(draw, words):
    """Some characters and bytes have no token, and the merges need not be in an order that training gives."""
    tokens = SPECIALS + [byte for byte in BYTE_TOKENS if byte != "<0xE6>" or draw.random() < 0.7]
    tokens += [character for character in sorted(set("".join(words))) if draw.random() < 0.95]
    pairs, known = [], set(tokens)
    for word in draw.choices(words, k=6000):
        middle = draw.randrange(len(word))
        left, right = word[max(0, middle - draw.randint(1, 3)) : middle], word[middle : middle + draw.randint(1, 3)]
        if left in known and right in known and len(pairs) < 400:
            pairs.append([left, right])
            tokens += [left + right] * (left + right not in known)
            known.add(left + right)
    falls_back = draw.random() < 0.5
    if draw.random() < 0.3:
        vocab = [[token, -draw.randint(2, 20) / 2] for token in tokens]
        return {"type": "Unigram", "unk_id": 0, "byte_fallback": falls_back, "vocab": vocab}, tokens
    if draw.random() < 0.5:
        draw.shuffle(pairs)
    settings = {"fuse_unk": draw.random() < 0.5, "ignore_merges": draw.random() < 0.3, "byte_fallback": falls_back}
    vocab = {token: number for number, token in enumerate(tokens)}
    return {
        "type": "BPE",
        "unk_token": draw.choice([None, "<unk>"]),
        **settings,
        "vocab": vocab,
        "merges": pairs,
    }, tokens


def draw_added_tokens(draw, tokens):
    def flags(*names):
        return {name: draw.random() < 0.3 for name in names}

    result, next_id = [], len(tokens)
    for content in [*SPECIALS, "[new]", "[new]er", "ing", "\ufb01", "CamelCase"]:
        number = tokens.index(content) if content in tokens else next_id
        next_id += number == next_id
        result.append(added(number, content, **flags("single_word", "lstrip", "rstrip", "normalized", "special")))
    return result


def draw_post_processor(draw):
    ends = {"cls": ["<s>", 1], "sep": ["</s>", 2]}
    single = [{"SpecialToken": {"id": "both", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    template = {
        "type": "TemplateProcessing",
        "single": draw.sample(single, 2),
        "pair": single,
        "special_tokens": {"both": {"id": "both", "ids": [1, 2], "tokens": ["<s>", "</s>"]}},
    }
    roberta = {"type": "RobertaProcessing", **ends, "trim_offsets": True, "add_prefix_space": False}
    return draw.choice(
        [None, roberta, {"type": "BertProcessing", **ends}, sequence("processors", byte_level(), template)]
    )


def draw_decoder(draw):
    choices = [
        *({"type": kind} for kind in ["ByteFallback", "Fuse"]),
        byte_level(),
        metaspace(draw.choice(["always", "first", "never"]), True),
        replace("String", MARK, " "),
        replace("Regex", r"\d+", "#"),
        {"type": "Strip", "content": " ", "start": draw.randrange(3), "stop": 0},
    ]
    return draw.choice([None, *[sequence("decoders", *draw.sample(choices, draw.randrange(4)))] * 4])


@pytest.mark.parametrize("seed", range(500 if FULL else 40))
def test_random_tokenizers(tmp_path, seed):
    draw = random.Random(seed)
    normalizers = draw_normalizers(draw)
    pre_tokenizers = draw_pre_tokenizers(draw, bool(normalizers))
    spec = {
        "normalizer": sequence("normalizers", *normalizers[:1], sequence("normalizers", *normalizers[1:])),
        "pre_tokenizer": sequence("pretokenizers", *pre_tokenizers),
    }
    texts = random_texts(seed, 200) + random_texts(seed, 2, FRAGMENTS[:-16], 2000)
    spec["model"], tokens = draw_model(draw, words_of(spec, texts))
    spec["added_tokens"] = draw_added_tokens(draw, tokens)
    spec.update(post_processor=draw_post_processor(draw), decoder=draw_decoder(draw))
    compare_both_ways(save(tmp_path, spec), texts)


@pytest.mark.parametrize("step", [1, -1])
def test_a_merge_at_the_end_of_a_long_word_can_change_its_start(tmp_path, step):
    letters = [chr(0x4E00 + i) for i in range(3000)]
    merges = [list(pair) for pair in zip(letters, letters[1:], strict=False)][::step]
    vocab = {token: number for number, token in enumerate(letters + ["".join(pair) for pair in merges])}
    save(tmp_path, {"model": {"type": "BPE", "vocab": vocab, "merges": merges}})
    compare_ids(tmp_path, ["".join(letters[:count]) for count in (511, 512, 513, 1025, 2999, 3000)])


def test_a_token_may_start_in_the_whitespace_that_another_swallowed(tmp_path):
    spec = {**showing_pieces(), "added_tokens": [added(256, "</s>", rstrip=True), added(257, "  "), added(258, "\n\n")]}
    compare_ids(save(tmp_path, spec), random_texts(11, 2000, ["</s>", " ", "\n", "a"], 10))


@pytest.mark.parametrize("seed", range(400 if FULL else 25))
def test_added_tokens_get_the_librarys_ids_whatever_they_state(tmp_path, seed):
    """As in files edited by hand: wrong ids, a token listed twice, and holes among the model's ids."""
    draw = random.Random(seed)
    pieces = ["a", " ", "\0", "<s>", "[new]"]
    bpe = {"type": "BPE", "vocab": dict(zip(pieces, draw.sample(range(8), 5), strict=True)), "merges": []}
    unigram = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in [*pieces, "<s>"]]}
    contents = ["<s>", "[new]", "\0", "</s>", "[new]er", "a\0"]
    tokens = [
        added(
            draw.randrange(20), content, **{flag: draw.random() < 0.4 for flag in ("special", "lstrip", "normalized")}
        )
        for content in draw.choices([*contents, ""], k=6)
    ]
    save(tmp_path, {"model": draw.choice([bpe, bpe, unigram]), "added_tokens": tokens})
    compare_both_ways(tmp_path, random_texts(seed, 100, pieces + contents))


def test_of_added_tokens_that_are_normalized_alike_the_last_counts(tmp_path):
    tokens = [added(256 + i, content, normalized=True) for i, content in enumerate(["Ab", "AB", "aB"])]
    save(tmp_path, {**showing_pieces(normalizer={"type": "Lowercase"}), "added_tokens": tokens})
    assert ours(tmp_path, "parse", ["AbAB"]) == [[258, 258]]


@pytest.mark.parametrize("kind", ["ByteLevelBPE", "SentencePieceBPE", "SentencePieceUnigram"])
def test_what_the_library_trains_and_extends(tmp_path, kind):
    tokenizer = getattr(implementations, kind + "Tokenizer")()
    unknown = {"unk_token": "<unk>"} if "Unigram" in kind else {}
    tokenizer.train_from_iterator(random_texts(14, 500), 600, show_progress=False, special_tokens=SPECIALS, **unknown)
    tokenizer.add_tokens(["\n", "[new]", "ing", " Word", "\xe9"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    compare_both_ways(tmp_path, random_texts(15, 500))


def test_a_piece_that_is_spelt_like_a_special_token_is_skipped_like_it(tmp_path):
    model = {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0.0], ["a", -1.0], ["<unk>", -2.0]]}
    save(tmp_path, {"model": model, "added_tokens": [added(2, "<unk>", special=True)]})
    compare_texts(tmp_path, [[0, 1, 2]], "skip")


def test_grapheme_clusters_of_every_class(tmp_path):
    characters = "a\r\n\xa9\u0300\u0600\u0903\u0915\u0958\u093c\u094d\u1000\u1039\u1100\u1161\u11a8\uac00\uac01"
    characters += "\u200b\u200c\u200d\u2605\u2764\U00010d69\U000113d1\U00016d63\U0001f1e9\U0001f3fd\U0001f468"
    normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(cluster_map()).decode()}
    fragments = [*characters, "\u0300", "\u0915\u094d", "\u2764\u200d", "\U0001f1e9\U0001f1ea"]
    compare_ids(save(tmp_path, showing_pieces(normalizer=normalizer)), random_texts(13, 30_000, fragments, 7))


def test_nul_in_a_vocabulary(tmp_path):
    vocab = {"\0": 0, "a": 1, "a\0": 2, "\\u0000": 3, '"\0': 4, '"': 5}
    save(tmp_path, {"model": {"type": "BPE", "vocab": vocab, "merges": ["a \0", '" \0'], "ignore_merges": True}})
    assert compare_ids(tmp_path, ['\0a\0"\0', "\\u0000"]) == [[0, 2, 4], [3]]


@pytest.mark.parametrize(
    "model",
    [
        {"type": "Unigram", "unk_id": None, "vocab": [["a", -1.0]]},
        {"type": "BPE", "unk_token": "<unk>", "vocab": {"a": 0}, "merges": []},
    ],
)
def test_an_unknown_character_without_an_unknown_token_fails_each_time(tmp_path, model):
    save(tmp_path, {"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model})
    with pytest.raises(Exception, match="(?i)unk"):
        reference(tmp_path).encode("a ab")
    first, second, fine = ours(tmp_path, "parse", ["a ab", "a ab", "a aa"])
    assert first == second and "no unknown token" in first["error"] and fine == [0, 0, 0]


def as_early_versions_saved_it(spec):
    spec["model"] = {key: spec["model"][key] for key in ("vocab", "merges")}
    spec["model"]["merges"] = ["#version: 0.2", *map(" ".join, spec["model"]["merges"])]
    for section in ("pre_tokenizer", "post_processor", "decoder"):
        del spec[section]["use_regex"]


def old_metaspace(spec):
    old = {"type": "Metaspace", "replacement": MARK, "str_rep": MARK, "add_prefix_space": True}
    spec["pre_tokenizer"]["pretokenizers"][1] = spec["decoder"] = old
    del spec["model"]["type"], spec["model"]["byte_fallback"]


def stripping_and_normalized_tokens(spec):
    spec["added_tokens"][0]["lstrip"] = spec["added_tokens"][1]["rstrip"] = True
    spec["added_tokens"] += [added(32100, "[new]", normalized=True, rstrip=True), added(32101, "[new]er", lstrip=True)]
    spec["added_tokens"] += [added(32102, "\ufb01\ufb01", normalized=True)]


def scores_of_17_digits(spec):
    """As a conversion from SentencePiece writes them; Hugging Face reads some of these one bit off."""
    spec["model"]["vocab"] = [[piece, float(np.float32(score))] for piece, score in spec["model"]["vocab"]]


def with_stripping_before_metaspace(spec):
    strip = {"type": "Strip", "strip_left": False, "strip_right": True}
    spec["normalizer"] = sequence("normalizers", spec["normalizer"], strip, replace("Regex", " {2,}", MARK))
    spec["pre_tokenizer"] = metaspace("first", True)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", as_early_versions_saved_it),
        ("t5", old_metaspace),
        ("t5", stripping_and_normalized_tokens),
        ("t5", scores_of_17_digits),
        ("t5", with_stripping_before_metaspace),
        ("t5", lambda spec: spec.update(pre_tokenizer={**metaspace("never", True), "add_prefix_space": False})),
        ("t5", lambda spec: spec.update(normalizer=None, pre_tokenizer=None, post_processor=None)),
    ],
)
def test_other_spellings_and_settings(shared, tmp_path, name, change):
    spec = json.loads((shared / "tokenizers" / name / "tokenizer.json").read_text("utf-8"))
    change(spec)
    ties = [" ".join(lead + unit * count for count in range(1, 40)) for unit in "0123456789.-*!aozX" for lead in "a1("]
    compare_ids(save(tmp_path, spec), random_texts(3, 3000) + ties)


@pytest.mark.parametrize("empty", ["", None])
def test_an_empty_character_map_changes_nothing(tmp_path, empty):
    """The library itself cannot load one."""
    texts = random_texts(12, 200)
    wanted = compare_ids(save(tmp_path, showing_pieces()), texts)
    save(tmp_path, showing_pieces(normalizer={"type": "Precompiled", "precompiled_charsmap": empty}))
    assert ours(tmp_path, "parse", texts) == wanted


def test_ties_follow_the_reference_reading_of_scores(tmp_path):
    """x + xx and xx + x tie but for rounding, which turns on the last bit of each score."""
    draw = random.Random(4)
    letters = [chr(0x4E00 + i) for i in range(300)]
    vocab = [["<unk>", 0.0], *([x * n, -draw.uniform(9, 12)] for x in letters for n in (1, 2))]
    spec = {"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": {"type": "Unigram", "unk_id": 0, "vocab": vocab}}
    compare_ids(save(tmp_path, spec), [" ".join(x * count for count in range(1, 16)) for x in letters])


BPE = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"model": {**BPE, "type": "WordPiece"}}, "model: WordPiece is not supported"),
        ({"model": {"vocab": {"a": 0}, "max_input_chars_per_word": 9}}, "model: WordPiece is not supported"),
        ({"model": {**BPE, "dropout": 0.1}}, "BPE with dropout is not supported"),
        ({"model": {**BPE, "end_of_word_suffix": "</w>"}}, "BPE with end_of_word_suffix"),
        ({"model": {**BPE, "continuing_subword_prefix": "##"}}, "BPE with continuing_subword_prefix"),
        ({"model": {**BPE, "merges": ["a b", "b a"]}}, "merges[1] does not join two tokens"),
        ({"model": {**BPE, "vocab": {"a": 0, "b": 0, "ab": 2}}}, "a second token with the id 0"),
        ({"model": {**BPE, "vocab": {"a": 0, "b": 1, "ab": 2**21}}}, "more than 2097151 ids"),
        ({"normalizer": sequence("normalizers", {"type": "BertNormalizer"})}, "normalizer: BertNormalizer is not"),
        ({"normalizer": sequence("normalizers", *[{"type": "NFC"}] * 65)}, "more than 64 steps"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAB"}}, "precompiled_charsmap is damaged"),
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, "pre_tokenizer: UnicodeScripts is not supported"),
        ({"pre_tokenizer": metaspace("last", True)}, "prepend_scheme 'last'"),
        ({"pre_tokenizer": sequence("pretokenizers", byte_level(), metaspace("first", True))}, "'first' after"),
        ({"pre_tokenizer": sequence("pretokenizers", byte_level(), byte_level())}, "a second ByteLevel"),
        ({"post_processor": {"type": "Reverse"}}, "post_processor: Reverse is not supported"),
        ({"post_processor": {"type": "BertProcessing", "cls": ["a", 0], "sep": ["c", 3]}}, "outside the vocabulary"),
        ({"added_tokens": [added(3, "c" * 1025)]}, "more than 1024 bytes"),
    ],
)
def test_anything_else_is_refused_by_name(tmp_path, change, saying):
    refused("run_tokenizer", save(tmp_path, {"model": BPE, **change}), "parse", saying=[str(tmp_path), saying])


def test_another_decoder_or_a_foreign_id_is_refused_only_in_decoding(tmp_path):
    assert "no token with the id 3" in ours(save(tmp_path, {"model": BPE}), "decode", [[2, 3]])[0]["error"]
    ids, text = ours(save(tmp_path, {"model": BPE, "decoder": {"type": "CTC"}}), "parse", ["ab", [2]])
    assert ids == [2] and "decoder: CTC is not supported" in text["error"]


def test_a_text_that_grows_without_end_is_refused(tmp_path):
    steps = [replace("String", "a", "a" * 64)] * 16
    spec = {"model": BPE, "normalizer": sequence("normalizers", *steps), "decoder": sequence("decoders", *steps)}
    ids, text, fine = ours(save(tmp_path, spec), "parse", ["a", [0], "b"])
    assert "16 times as long" in ids["error"] and "16 times as long" in text["error"] and fine == [1]
