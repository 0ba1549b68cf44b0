"""lm-tokenize as users run it: forms of input, threads, token width, and refusals."""

import gzip
import io
import json
import random

import pytest
from support.programs import refused, run
from support.tokenizing import json_lines, read_documents, tokenize

TEXTS = ["plain", "", 'a "quote", \\ / \b\f\n\r\t', "caf\xe9 \u6f22 \U0001f600", "nul \0 inside"]
CLEAN = json_lines(TEXTS)


def byte_ids(texts):
    return [[*text.encode(), 256] for text in texts]


def many_texts(seed, count):
    draw = random.Random(seed)
    return [draw.randbytes(draw.randrange(600)).hex(" ", 3) for _ in range(count)]


def records(write, separator="\n"):
    return "".join(write(text) + separator for text in TEXTS).encode()


def named_gzip(content):
    buffer = io.BytesIO()
    with gzip.GzipFile("a-name-in-the-header.json", "wb", fileobj=buffer) as file:
        file.write(content)
    return buffer.getvalue()


def unigram_file(folder, size=3, **sections):
    vocab = [["<unk>", 0], *([f"w{i}", -1] for i in range(1, size))]
    spec = {"model": {"type": "Unigram", "unk_id": 0, "vocab": vocab}, **sections}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder / "tokenizer.json"


FORMS = {
    "clean": CLEAN,
    "byte-order marks": b"".join(b"\xef\xbb\xbf" + line for line in CLEAN.splitlines(keepends=True)),
    "CRLF and blank lines": b"\r\n" + CLEAN.replace(b"\n", b"\r\n \t\r\n\n"),
    "no final newline": CLEAN[:-1],
    "raw UTF-8": records(lambda text: json.dumps({"text": text}, ensure_ascii=False)),
    "other keys": records(lambda text: json.dumps({"a": [{"text": 1}], "text": text, "z": {"text": "no"}})),
    "Python's NaN": records(lambda text: json.dumps({"score": float("nan"), "text": text})),
    "gzip under a plain name": gzip.compress(CLEAN),
    "gzip members": b"".join(map(named_gzip, [CLEAN[:20], b"", CLEAN[20:]])) + bytes(100),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_file_give_the_same_ids(tmp_path, form):
    assert tokenize(tmp_path, "bytes", FORMS[form]) == byte_ids(TEXTS)


def test_gzip_headers_across_read_boundaries(tmp_path):
    texts = [str(i) for i in range(50_000)]
    assert tokenize(tmp_path, "bytes", b"".join(named_gzip(json_lines([text])) for text in texts)) == byte_ids(texts)


def test_a_spelt_out_end_token_is_not_doubled(tmp_path):
    texts = ["a<|endoftext|>", "<|endoftext|>b", ""]
    assert tokenize(tmp_path, "bytes", json_lines(texts)) == [[97, 256], [256, 98, 256], [256]]


def test_broken_unicode_is_replaced_and_counted(tmp_path):
    broken = b"\xff \xe2\x82 \xed\xa0\x80 \xc0\xaf \xf4\x90"
    (tmp_path / "x.json").write_bytes(b'{"text": "' + broken + b'\\ud800\\ud83d\\ude00\\udc00", "url": "\xff"}')
    result = run("lm-tokenize", "--tokenizer", "bytes", "--output", tmp_path, tmp_path / "x.json")
    wanted = broken.decode(errors="replace") + "\ufffd\U0001f600\ufffd"
    assert read_documents(tmp_path / "x.bin") == byte_ids([wanted])
    assert f"U+FFFD: {wanted.count(chr(0xFFFD))}\n" in result.stderr


def test_the_output_does_not_depend_on_threads(tmp_path):
    texts = {"a.json.gz": many_texts(1, 4000), "b.jsonl": [*many_texts(2, 2000), "long " * 300_000], "c.json": ["c"]}
    for name, content in texts.items():
        (tmp_path / name).write_bytes(gzip.compress(json_lines(content), 1) if "gz" in name else json_lines(content))
    outputs = []
    for threads in 1, 2, 7:
        folder = tmp_path / str(threads)
        result = run("lm-tokenize", "--tokenizer=bytes", "--output", folder, "--threads", threads, *texts, cwd=tmp_path)
        assert "3 files, 6002 documents" in result.stdout
        outputs.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert sorted(outputs[0]) == ["a.bin", "a.h5", "b.bin", "b.h5", "c.bin", "c.h5"]
    assert outputs[0] == outputs[1] == outputs[2]
    for name, content in texts.items():
        assert read_documents(tmp_path / "7" / f"{name[0]}.bin") == byte_ids(content)


@pytest.mark.parametrize(("highest", "dtype", "width"), [(65535, "auto", 2), (65535, "uint32", 4), (65536, "auto", 4)])
def test_width_follows_the_highest_id(tmp_path, highest, dtype, width):
    path = unigram_file(tmp_path, highest, added_tokens=[{"id": highest, "content": "<end>"}])
    assert tokenize(tmp_path, path, json_lines(["w7"]), "--eos_token", "<end>", "--dtype", dtype) == [[7, highest]]
    assert (tmp_path / "tokens" / "input.bin").stat().st_size == 1024 + 2 * width


def expect_refusal(folder, *options, saying, content=CLEAN, tokenizer="bytes"):
    (folder / "in.json.gz").write_bytes(content)
    refused(
        "lm-tokenize", "--tokenizer", tokenizer, "--output", "out", *options, "in.json.gz", saying=saying, cwd=folder
    )
    assert not list(folder.glob("out/*"))


LONG = json_lines(many_texts(3, 3000))
PACKED = gzip.compress(LONG, 1)
BAD_INPUTS = {
    "cut in the data": (PACKED[:-5000], ["byte", "truncated"]),
    "cut in the trailer": (PACKED[:-3], ["truncated"]),
    "cut in the header": (PACKED[:5], ["truncated"]),
    "bad CRC": (PACKED[:-8] + bytes(4) + PACKED[-4:], ["CRC"]),
    "damage that breaks a record": (gzip.compress(LONG, 0).replace(b'"text"', b'?text"', 1), ["CRC"]),
    "junk after gzip": (PACKED + b"junk", [f"byte {len(PACKED)}", "not gzip"]),
    "broken line": (gzip.compress(LONG + b'\n{"text": "a" "b"}\n' + LONG + b"{", 1), ["line 3002, column 14", "JSON"]),
    "cut line": (CLEAN[:-5], ["line 5", "ends inside"]),
    "pretty-printed": (b'{\n  "text": "a"\n}\n', ["line 1", "one line"]),
    "no text": (b'{"meta": {"text": "a"}}', ["line 1", 'no "text"']),
    "null text": (CLEAN + b'{"text": null}', ["line 6", "not a string"]),
    "deep": (b'{"a": ' + b"[" * 100_000, ["limit of 1024"]),
    "prose": (b"Once upon a time\n", ["line 1", "not a JSON object"]),
    "empty": (b"", ["empty"]),
    "UTF-16": (CLEAN.decode().encode("utf-16"), ["UTF-16", "iconv"]),
    "UTF-16 in gzip": (gzip.compress(CLEAN.decode().encode("utf-16-le")), ["UTF-16"]),
    "Parquet": (b"PAR1\x15\x04", ["Parquet"]),
    "HTML": (b"\n<!DOCTYPE html>", ["HTML"]),
    "LFS": (b"version https://git-lfs.github.com/spec/v1\n", ["git lfs pull"]),
}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_is_one_line_and_no_output(tmp_path, case):
    content, saying = BAD_INPUTS[case]
    expect_refusal(tmp_path, "--threads", 4, content=content, saying=["in.json.gz", *saying])


def test_a_record_over_the_limit(tmp_path):
    content = gzip.compress(CLEAN + b'{"text": "') + gzip.compress(b"a" * 2**20) * 65
    expect_refusal(tmp_path, content=content, saying=["line 6", "limit of 64.0 MiB"])


def test_files_before_a_bad_one_are_finished(tmp_path):
    contents = {"a.json": LONG, "b.json": LONG + b"{", "c.json": b"{"}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    options = ["--tokenizer", "bytes", "--output", "out", "--threads", 8]
    refused("lm-tokenize", *options, *contents, saying=["b.json: line 3001"], cwd=tmp_path)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.bin", "a.h5"]


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["--thread", "2"], ["--threads"]),
        (["--threads", "0"], ["--threads"]),
        (["--dtype", "int8"], ["uint16"]),
        (["--eos_token", "</s>"], ["no token '</s>'"]),
        (["absent.json"], ["absent.json", "No such file"]),
        (["./in.json.gz"], ["would both become", "in.bin"]),
        (["--output", "in.json.gz"], ["not a folder"]),
    ],
)
def test_bad_command_lines(tmp_path, options, saying):
    expect_refusal(tmp_path, *options, saying=saying)


def test_an_input_is_never_overwritten(tmp_path):
    (tmp_path / "in.h5").write_bytes(CLEAN)
    expect_refusal(tmp_path, "--output", ".", "in.h5", saying=["in.h5", "overwrite"])
    assert (tmp_path / "in.h5").read_bytes() == CLEAN


def test_tokenizers_that_do_not_fit_the_options(tmp_path):
    path = unigram_file(tmp_path, 65537)
    expect_refusal(tmp_path, tokenizer=path, saying=["--eos_token"])
    expect_refusal(tmp_path, "--eos_token", "w1", "--dtype", "uint16", tokenizer=path, saying=["65536", "uint32"])


@pytest.mark.parametrize(
    ("sections", "name"),
    [
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}}, "normalizer: NFKC"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "/////w=="}}, "precompiled_charsmap"),
        ({"pre_tokenizer": {"type": "Digits"}}, "pre_tokenizer: Digits"),
        ({"post_processor": {"type": "BertProcessing"}}, "post_processor: BertProcessing"),
        ({"model": {"type": "WordPiece", "vocab": {"a": 0}}}, "model: WordPiece"),
        ({"model": {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}}, "BPE with merges"),
        ({"model": {"type": "Unigram", "vocab": [["a", 0]], "unk_id": 0, "byte_fallback": True}}, "byte_fallback"),
        ({"added_tokens": [{"id": 3, "content": "x", "single_word": True}]}, "single_word"),
        ({"added_tokens": [{"id": 9, "content": "x"}]}, "the id 9"),
    ],
)
def test_other_components_are_refused_by_name(tmp_path, sections, name):
    expect_refusal(tmp_path, tokenizer=unigram_file(tmp_path, **sections), saying=["tokenizer.json", name])
