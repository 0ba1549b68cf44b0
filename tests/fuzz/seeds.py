"""usage: python3 seeds.py FOLDER

Writes each fuzz target's first inputs into FOLDER/TARGET, and words worth trying into FOLDER/TARGET.dict.
"""

import base64
import gzip
import json
import re
import struct
import sys
from itertools import count
from pathlib import Path

TEXTS = [
    "",
    "plain text, longer than a vector of thirty-two bytes",
    'é "q" \\ / \n\t\0 日本 \U0001f642',
    "\ud800 alone",
]
SPACE = "▁"
WORDS = r"(?i:'s|'t)|[^\r\n\p{L}]?\p{L}+|\p{N}{1,3}|\s+(?!\S)|\s+"


def record():
    yield from (json.dumps({"text": text}).encode() for text in TEXTS)
    yield json.dumps({"a": [1, -2.5e3, True, False, None, {"text": 1}], "text": TEXTS[2]}, ensure_ascii=False).encode()
    yield b'{"te\\u0078t": "\xff\xc3", "n": NaN, "i": -Infinity, "text": "\\b\\f\\r\\/"}\r'


def zstd_frame(content):
    """One block, stored as it is."""
    return (
        b"\x28\xb5\x2f\xfd\xa0"
        + struct.pack("<I", len(content))
        + struct.pack("<I", len(content) << 3 | 1)[:3]
        + content
    )


def documents():
    lines = b"\n".join(record()) + b"\n"
    array = json.dumps([{"text": text, "n": [[]]} for text in TEXTS], indent=1).encode()
    prose = "First line\r\nsecond é\n\n \nAnother paragraph\n%%\nwhich ends with no newline".encode() * 2
    for content in (lines, b"\xef\xbb\xbf" + array, prose):
        for options in (0, 0x04, 0x08, 0x0C, 0x10, 0x20):
            yield bytes([options]) + content
        half = len(content) // 2
        yield b"\0" + gzip.compress(content[:half], mtime=0) + gzip.compress(content[half:], 0, mtime=0)
        yield b"\0" + zstd_frame(content[:half]) + zstd_frame(content[half:])
    for other in (b"PAR1", b"<!DOCTYPE html>", b"version https://git-lfs", lines.decode("latin-1").encode("utf-16")):
        yield b"\0" + other


def double_array(replacements):
    """A character map in the layout that common/text/normalizers/precompiled.c describes."""
    units, bases, values = {0: 0}, set(), bytearray()

    def place(index, keys):
        labels = sorted({key[0] if key else 0 for key in keys})
        base = next(b for b in count(1) if b not in bases and all(b ^ label not in units for label in labels))
        bases.add(base)
        units[index] |= (index ^ base) << 10 | (b"" in keys) << 8
        units.update({base ^ label: label for label in labels})
        if b"" in keys:
            units[base] = 1 << 31 | len(values)
            values.extend(keys[b""] + b"\0")
        for label in filter(None, labels):
            place(base ^ label, {key[1:]: value for key, value in keys.items() if key and key[0] == label})

    place(0, {key.encode(): value.encode() for key, value in replacements.items()})
    size = (max(units) // 256 + 1) * 256
    return struct.pack(f"<{size + 1}I", 4 * size, *(units.get(i, 0) for i in range(size))) + values


REPLACEMENTS = {"\t": " ", "ª": "a", "ﬁ": "fi", "e\u0301": "é", "\u200d": ""}


def character_map():
    text = "".join(REPLACEMENTS).encode()
    for replacements in (REPLACEMENTS, {"a": "b"}):
        yield bytes([len(text)]) + text + double_array(replacements)


def part(kind, **settings):
    return {"type": kind, **settings}


def tokenizer(model, normalizers, pre_tokenizers, post_processor, decoders):
    def sequence(key, steps):
        return part("Sequence", **{key: steps}) if len(steps) > 1 else steps[0] if steps else None

    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": text, "special": True, **switches} for i, text in enumerate(["<unk>", "<s>", "</s>"])]
    added.append({"id": len(model["vocab"]), "content": "It", "special": False, **dict.fromkeys(switches, True)})
    root = {
        "added_tokens": added,
        "normalizer": sequence("normalizers", normalizers),
        "pre_tokenizer": sequence("pretokenizers", pre_tokenizers),
        "post_processor": post_processor,
        "decoder": sequence("decoders", decoders),
        "model": model,
    }
    return json.dumps(root, ensure_ascii=False, separators=(",", ":")).encode()


def bpe(alphabet, space, as_pairs, **settings):
    merges = [["a", "a"], ["a", "b"], [space, "ab"], ["aa", "aa"], [space, space]]
    tokens = ["<unk>", "<s>", "</s>", *alphabet, *map("".join, merges)]
    vocab = {text: i for i, text in enumerate(tokens)}
    return part("BPE", vocab=vocab, merges=merges if as_pairs else list(map(" ".join, merges)), **settings)


def tokenizer_file():
    def replace(pattern, content, kind="String"):
        return part("Replace", pattern={kind: pattern}, content=content)

    def split(pattern, behavior, kind="Regex"):
        return part("Split", pattern={kind: pattern}, behavior=behavior, invert=False)

    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    specials = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    template = part("TemplateProcessing", single=single, pair=[], special_tokens=specials)
    metaspace = part("Metaspace", replacement=SPACE, prepend_scheme="always", split=True)
    charsmap = part("Precompiled", precompiled_charsmap=base64.b64encode(double_array(REPLACEMENTS)).decode())
    pieces = [
        [text, -i / 3] for i, text in enumerate(["<unk>", "<s>", "</s>", SPACE, "a", "b", "ab", SPACE + "a", "é"])
    ]
    unigram = part("Unigram", unk_id=0, vocab=pieces, byte_fallback=False)
    yield tokenizer(unigram, [charsmap], [part("WhitespaceSplit"), metaspace], template, [metaspace])
    tidy = [part("NFKC"), part("Lowercase"), part("Strip", strip_left=True, strip_right=True)]
    yield tokenizer(unigram, [*tidy, replace(" {2,}", " ", "Regex")], [metaspace], None, [])

    visible = [chr(byte) for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    spelt_bytes = visible + [chr(256 + i) for i in range(256 - len(visible))]
    level = part("ByteLevel", add_prefix_space=False, trim_offsets=True, use_regex=True)
    digits = part("Digits", individual_digits=True)
    roberta = part("RobertaProcessing", sep=["</s>", 2], cls=["<s>", 1])
    yield tokenizer(bpe(spelt_bytes, "Ġ", False), [], [level], roberta, [level])
    yield tokenizer(bpe("abĠ", "Ġ", False), [part("NFC")], [digits, level], level, [level])
    words = split(WORDS, "Isolated")
    both = part("Sequence", processors=[level, template])
    yield tokenizer(bpe("abĠ", "Ġ", True, ignore_merges=True), [], [words, level | {"use_regex": False}], both, [level])

    letters = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    decoders = [replace(SPACE, " "), part("ByteFallback"), part("Fuse"), part("Strip", content=" ", start=1, stop=0)]
    model = bpe(["a", "b", SPACE, *(f"<0x{byte:02X}>" for byte in range(256))], SPACE, True, **letters)
    yield tokenizer(model, [part("Prepend", prepend=SPACE), replace(" ", SPACE)], [], template, decoders)
    model = bpe(["a", "b", SPACE, "<0x0A>", "<0xC3>"], SPACE, False, **letters)
    yield tokenizer(model, [], [metaspace | {"prepend_scheme": "first", "split": False}], template, decoders)
    for behavior in ("Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"):
        yield tokenizer(model, [part("NFD")], [split("a", behavior, "String"), part("Punctuation")], None, [])


def pattern():
    for source in (WORDS, r" ?[^(\s|[.,!?…])]+", r"[\x{4e00}-\u9fa5&&\P{Lu}]++|(?<=a)\d*?|^\w.$|\b", "(?:a|é){2,}", ""):
        yield bytes([len(source.encode())]) + (source + TEXTS[2] + " It's 1234 aéa  b").encode()


def token_file():
    for magic, version, tokens, width in ((20240520, 1, 3, 2), (20240801, 7, 3, 4), (20240801, 0, 0, 4)):
        yield struct.pack("<3i", magic, version, tokens).ljust(1024, b"\0") + bytes(range(3 * width))


def megatron_index():
    for code, width, ends, modes in ((8, 2, [0, 1, 2, 3], b""), (4, 4, [0, 2, 2, 3], b"\0\1\0"), (5, 8, [0], b"")):
        arrays = struct.pack(f"<3i3q{len(ends)}q", 2, 0, 5, 0, 2 * width, 2 * width, *ends)
        yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, len(ends)) + arrays + modes


def numpy_array():
    for version, form, width in ((1, "<H", 2), (2, "<I", 8)):
        text = f"{{'descr': '<i{width}', 'fortran_order': False, 'shape': (3,), }}\n".encode()
        yield b"\x93NUMPY" + bytes([version, 0]) + struct.pack(form, len(text)) + text + bytes(3 * width)


def safetensors():
    for dtype, width in (("F32", 4), ("BF16", 2), ("F16", 2)):
        header = {
            "__metadata__": {"format": "pt"},
            "indices": {"dtype": "I64", "shape": [2], "data_offsets": [0, 16]},
            "matrix": {"dtype": dtype, "shape": [2, 3], "data_offsets": [16, 16 + 6 * width]},
            "vector": {"dtype": dtype, "shape": [4], "data_offsets": [16 + 6 * width, 16 + 10 * width]},
        }
        text = json.dumps(header).encode()
        yield struct.pack("<Q", len(text)) + text + bytes(range(16 + 10 * width))


def weight_index():
    for name in (
        "lm_head.weight",
        "_orig_mod.module.lm_head.weight",
        "blocks.0.attn.q_proj.lora_A.weight",
        "norm.weight",
    ):
        text = json.dumps({name: {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]}}).encode()
        index = {"metadata": {"total_size": 28}, "weight_map": {name: "a", "model.norm.weight": "b"}}
        yield json.dumps(index).encode() + b"\0" + struct.pack("<Q", len(text)) + text + bytes(range(12))


def field(number, value):
    """This is a field of Protocol Buffers: a varint, a float, or bytes."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    if isinstance(value, int):
        return varint(number << 3) + varint(value % 2**64)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def sentencepiece_model():
    pieces = {"<s>": 3, "</s>": 3, "<unk>": 2, "<x>": 4, "<0x41>": 6} | dict.fromkeys(
        ["a", "b", "ab", SPACE, "abab"], 1
    )
    listed = b"".join(
        field(1, field(1, text.encode()) + field(2, -i / 3) + field(3, kind))
        for i, (text, kind) in enumerate(pieces.items())
    )
    with_text = next(character_map())
    for model_type, charsmap in ((1, with_text[1 + with_text[0] :]), (2, b"")):
        trainer = field(3, model_type) + field(35, 1) + field(40, 2) + field(41, -1) + field(47, b"</s>")
        yield listed + field(2, trainer) + field(3, field(2, charsmap) + field(3, 1))


def tokenizer_folder():
    vocab = json.dumps({text: i for i, text in enumerate(["\u0120", "a", "b", "ab", "abab", "<s>"])}).encode()
    yield from (bytes([choice]) + vocab + b"\0#version: 0.2\r\na b\nab ab\n" for choice in (0, 1))
    yield from (bytes([choice]) + model for choice in (2, 3, 4) for model in sentencepiece_model())


def hub_name():
    yield from (b"t5-base\0$HOME/a", b"google-t5/t5-base@refs/pr/1\0${HOME}$", b"a/b.json")


def saved_dataset():
    state = {"_data_files": [{"filename": "a"}, {"filename": "a"}], "_indices_data_files": [], "_split": None}
    for splits in ["train"], ["test", "train"]:
        yield json.dumps(state).encode() + b"\0" + json.dumps({"splits": splits}).encode()


def id_list():
    yield from (b"1 2,3;\r\n[2147483646]", b'1\t"a"\n2\t"b"\n', b"tensor([[1, 2]], device='cpu')", b"array([1])")
    yield from (b'{"ids": [1, 2], "text": "a"}', b'{"input_ids": [[1], [2]]}')


def main(folder):
    targets = (record, documents, character_map, tokenizer_file, pattern, token_file, safetensors, weight_index)
    targets += (megatron_index, numpy_array, sentencepiece_model, tokenizer_folder, hub_name, saved_dataset, id_list)
    for target in targets:
        inputs = folder / target.__name__
        inputs.mkdir(parents=True, exist_ok=True)
        words = {b'"null"', b'"-1"', b'"\\\\ud83d"', b'"\\\\ude42"', b'"\\xef\\xbb\\xbf"', b'"\\x0d\\x0a"'}
        for number, seed in enumerate(target()):
            (inputs / str(number)).write_bytes(seed)
            words.update(re.findall(rb'"[A-Za-z_]\w{2,30}"', seed))
        inputs.with_suffix(".dict").write_bytes(b"\n".join(sorted(words)) + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
