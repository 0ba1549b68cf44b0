"""Texts that are hard to tokenize, and the comparison of a tokenizer.json with Hugging Face's library."""

import json
import random

import pytest
from tokenizers import Tokenizer, pre_tokenizers

from support.programs import run

MARK = "\u2581"
FRAGMENTS = [
    *" \t\n\r\x00\x01\x0b\x1c\x7f\x85\xa0\u2003\u3000\u200b\u200d\ufeff\ufffd\u2581",
    *"aeoIT.,-01<>/_'\xaa\xb2\xb4\xe9\u0300\u0301\u0308\u0323\u0600\u0663\u0897\u1100\u1161\u11a7\u11a8\u2026\u2460",
    *"\u0130\u017f\u03a3\u212a\u304b\u3099\u6f22\uac00\u2019",
    *"\ufb01\ufdfa\ufe0f\uff76\uff9e\U0001f1e9\U0001f1ea\U0001f3fd\U0001f468\U0001d400",
    *[" ", " ", "  ", "    ", "\r\n", "\n\n", "...", "000", "12345", "---", "'s", "'S", "'ll", "'Re", "'ve", "'t"],
    *["the", " the ", "ing", " Word", "CamelCase", "internationalization", "\uff1cunk\uff1e", "<0x41>"],
    *["<s>", "</s>", "<pad>", "<unk>", "<extra_id_0>", "<extra_id_1", "<extra_id_10>", "<|endoftext|>", "<|im_end|>"],
    *["[new]", "[new]er", "|||IP_ADDRESS|||"],
]


def random_texts(seed, count, fragments=FRAGMENTS, longest=24):
    draw = random.Random(seed)
    return ["".join(draw.choices(fragments, k=draw.randrange(longest))) for _ in range(count)]


def added(token_id, content, **flags):
    defaults = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": token_id, "content": content, **defaults, **flags}


def sequence(member, *steps):
    return {"type": "Sequence", member: list(steps)}


def metaspace(scheme, split, mark=MARK):
    return {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme, "split": split}


def byte_level(add_prefix_space=False, use_regex=True):
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def split(regex, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}


def showing_pieces(*steps, normalizer=None):
    """A tokenizer whose ids spell each piece of these steps, after a sign of its start."""
    vocab = {spelling: number for number, spelling in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    signs = [metaspace("never", False, "\ue000"), metaspace("always", False, "\ue001"), byte_level(use_regex=False)]
    return {
        "normalizer": normalizer,
        "pre_tokenizer": sequence("pretokenizers", *steps, *signs),
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def save(folder, spec):
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder


def reference(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def ours(folder, mode, items):
    return json.loads(run("run_tokenizer", folder, mode, input=json.dumps(items)).stdout)


def assert_same(got, wanted, items):
    for mine, theirs, item in zip(got, wanted, items, strict=True):
        if mine != theirs:
            at = next((i for i, (a, b) in enumerate(zip(mine, theirs, strict=False)) if a != b), 0)
            shown = mine if isinstance(mine, dict) else mine[at : at + 20]
            pytest.fail(f"{item[:200]!a}: from position {at}, {shown!a} is not {theirs[at : at + 20]!a}")


def compare_ids(folder, texts, mode="parse", tokenizer=None):
    """Returns the ids."""
    tokenizer = tokenizer or reference(folder)
    tokenizer.encode_special_tokens = mode == "keep"
    wanted = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    assert_same(ours(folder, mode, texts), wanted, texts)
    return wanted


def compare_texts(folder, rows, mode="decode", tokenizer=None):
    wanted = (tokenizer or reference(folder)).decode_batch(rows, skip_special_tokens=mode == "skip")
    assert_same(ours(folder, mode, rows), wanted, rows)


def compare_both_ways(folder, texts):
    """Special tokens parsed and kept; then the ids of the texts, and random ones, decoded with and without them."""
    tokenizer = reference(folder)
    compare_ids(folder, texts, "keep", tokenizer)
    rows = compare_ids(folder, texts, "parse", tokenizer)
    draw, ids = random.Random(7), sorted(tokenizer.get_vocab().values())
    rows += [draw.choices(pool, k=draw.randrange(8)) for pool in (ids, ids[:300], ids[-30:]) for _ in texts[::8]]
    compare_texts(folder, rows, "decode", tokenizer)
    compare_texts(folder, rows, "skip", tokenizer)
