"""The forms in which lm-tokenize takes text, and what it does with bad input."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import zlib

import pytest
from support.programs import full_only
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

TEXTS = ["plain", "", 'a "quote", \\ / \b\f\n\r\t }], \\', "caf\xe9 \u6f22 \U0001f600", "nul \0 inside"]
CLEAN = json_lines(TEXTS)
MARK = b"\xef\xbb\xbf"
LONG_TEXTS = many_texts(3, 3000)
LONG = json_lines(LONG_TEXTS)
PACKED, FRAME = gzip.compress(LONG, 1), zstd_frame(LONG)


def records(write):
    return "".join(write(text) + "\n" for text in TEXTS).encode()


def array(texts, **layout):
    return json.dumps([{"a": [{"text": "]"}], "text": text} for text in texts], **layout).encode()


def named_gzip(content):
    buffer = io.BytesIO()
    with gzip.GzipFile("a-name-in-the-header.json", "wb", fileobj=buffer) as file:
        file.write(content)
    return buffer.getvalue()


def tar_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("x.json"))
    return buffer.getvalue()


def long_window_frame(content):
    """One raw block under the header of zstd --long=31."""
    return b"\x28\xb5\x2f\xfd\0" + bytes([31 - 10 << 3]) + (len(content) << 3 | 1).to_bytes(3, "little") + content


SKIPPABLE_FRAME = b"\x5e\x2a\x4d\x18\x03\0\0\0abc"
FORMS = {
    "clean": CLEAN,
    "byte-order marks": b"".join(MARK + line for line in CLEAN.splitlines(keepends=True)),
    "CRLF and blank lines": b"\r\n" + CLEAN.replace(b"\n", b"\r\n \t\r\n\n"),
    "no final newline": CLEAN[:-1],
    "raw UTF-8": records(lambda text: json.dumps({"text": text}, ensure_ascii=False)),
    "other keys": records(lambda text: json.dumps({"a": [{"text": 1}], "text": text, "z": {"text": "no"}})),
    "Python's NaN": records(lambda text: json.dumps({"score": float("nan"), "text": text})),
    "gzip": gzip.compress(CLEAN),
    "gzip members": b"".join(map(named_gzip, [CLEAN[:20], b"", CLEAN[20:]])) + bytes(100),
    "zstd frames": SKIPPABLE_FRAME.join([b"", zstd_frame(CLEAN[:20]), zstd_frame(b"") + zstd_frame(CLEAN[20:]), b""]),
    "zstd with a long window": long_window_frame(CLEAN),
    "array": array(TEXTS),
    "pretty array from Windows": MARK + array(TEXTS, indent=2, ensure_ascii=False).replace(b"\n", b"\r\n") + b"\r\n",
    "array with a last comma": b"[\n" + CLEAN.replace(b"\n", b",\n") + b"]",
    "arrays in a row": gzip.compress(array(TEXTS[:2])) + gzip.compress(b"[]\n" + MARK + array(TEXTS[2:])),
    "array of strings": zstd_frame(json.dumps(TEXTS).encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_file_give_the_same_ids_under_any_name(tmp_path, form):
    assert tokenize(tmp_path, "bytes", FORMS[form], name="input") == byte_ids(TEXTS)


def test_gzip_headers_across_read_boundaries(tmp_path):
    texts = [str(i) for i in range(50_000)]
    assert tokenize(tmp_path, "bytes", b"".join(named_gzip(json_lines([text])) for text in texts)) == byte_ids(texts)


def test_another_text_field(tmp_path):
    content = records(lambda text: json.dumps({"id": "1", "b\xf6dy": text + " and more", "text": "no"}))
    assert tokenize(tmp_path, "bytes", content, "--text_field", "b\xf6dy") == byte_ids(t + " and more" for t in TEXTS)


PROSE = 'One "line",\n  two\\ \0\n\n \t\nthree \xe9\n==\nfour\n'
SPLITS = {
    "--split=line": ['One "line",', "  two\\ \0", "three \xe9", "==", "four"],
    "--split=paragraph": ['One "line",\n  two\\ \0', "three \xe9\n==\nfour"],
    "--split=file": [PROSE[:-1]],
    "--separator===": ['One "line",\n  two\\ \0\n\n \t\nthree \xe9', "four"],
}


@pytest.mark.parametrize("option", SPLITS)
def test_plain_text_however_it_was_saved(tmp_path, option):
    clean = PROSE.encode()
    contents = {
        "clean.txt": clean,
        "windows.txt": MARK + b"\r\n" + clean.replace(b"\n", b"\r\n") + b"\r\n",
        "mac.txt": clean.replace(b"\n", b"\r"),
        "unended": clean[:-1],
        "packed.txt.zst": zstd_frame(clean),
    }
    write_files(tmp_path, contents)
    tokenize_bytes(tmp_path, option, *contents)
    assert [read_documents(path) for path in tmp_path.glob("out/*.bin")] == [byte_ids(SPLITS[option])] * len(contents)


def test_line_ends_and_separators_across_read_boundaries(tmp_path):
    content = b"a\r\nb\r\n=====\r\n" * 300_000  # of 13 bytes, so that a read ends at each of them
    assert tokenize(tmp_path, "bytes", content, "--separator======", name="input") == byte_ids(["a\nb"]) * 300_000


@pytest.mark.parametrize(
    ("name", "line", "options"),
    [
        ("input", "[Chorus]", []),
        ("input", "BZh stands for Brittany", []),
        ("input", '<doc id="1">', []),
        ("input", "<!-- a comment -->", []),
        ("input", "\x1b[1mbold\x1b[0m " * 40 + "\0", []),
        ("input.txt", '["Quoted," he said]', []),
        ("input.txt", "{{Infobox}}", []),
        ("input.json", '{"text": "a"}', ["--format=text"]),
        ("input.csv", "<html>", ["--format=text"]),
    ],
)
def test_text_that_starts_like_something_else(tmp_path, name, line, options):
    assert tokenize(tmp_path, "bytes", line.encode(), *options, name=name) == byte_ids([line])


BROKEN = b"\xff \xe2\x82 \xed\xa0\x80 \xc0\xaf \xf4\x90"


def test_broken_unicode_is_replaced_and_counted(tmp_path):
    record = b'{"text": "' + BROKEN + b'\\ud800\\ud83d\\ude00\\udc00", "url": "\xff"}'
    write_files(tmp_path, {"a.json": record, "b.txt": BROKEN})
    result = tokenize_bytes(tmp_path, "a.json", "b.txt")
    text = BROKEN.decode(errors="replace")
    assert read_documents(tmp_path / "out/a.bin") == byte_ids([text + "\ufffd\U0001f600\ufffd"])
    assert read_documents(tmp_path / "out/b.bin") == byte_ids([text])
    assert f"U+FFFD: {2 * text.count(chr(0xFFFD)) + 2}\n" in result.stderr


@pytest.mark.parametrize(
    ("content", "saying"),
    [
        (CLEAN + b'{"text": "\\ud83d\\ude00 \\ud800"}', ["line 6, column 24", "lone surrogate"]),
        (b'[\n{"url": "\xff",\n "text": "a\xff"}]', ["line 3, column 12", "invalid UTF-8"]),
        (b"\n\xef\xbf\xbd is fine\r\ncaf\xe9\r\n", ["line 3, column 4", "invalid UTF-8"]),
    ],
)
def test_strict_mode_names_the_place(tmp_path, content, saying):
    expect_refusal(tmp_path, "--strict", "--split=file", content=content, name="in", saying=["in: ", *saying])


UNREADABLE = ["nor JSON or UTF-8 text", "unpack it", "iconv -f ENCODING -t UTF-8"]
STORY = b"Once upon a time.\n" * 500
OTHER_KINDS = {
    "UTF-16": (CLEAN.decode().encode("utf-16"), ["iconv -f UTF-16 "]),
    "UTF-32": (CLEAN.decode().encode("utf-32"), ["iconv -f UTF-32"]),
    "UTF-16 without a mark": ("Once upon a time".encode("utf-16-be"), UNREADABLE),
    "xz": (lzma.compress(CLEAN), UNREADABLE),
    "bzip2": (bz2.compress(CLEAN), UNREADABLE),
    "zip": (b"PK\x03\x04\x14\0" + STORY, UNREADABLE),
    "lz4": (b"\x04\x22\x4d\x18" + STORY, UNREADABLE),
    "tar": (tar_archive(), UNREADABLE),
    "PDF": (b"%PDF-1.7\n" + STORY, UNREADABLE),
    "Git LFS": (b"version https://git-lfs.github.com/spec/v1\n", ["git lfs pull"]),
    "binary": (random.Random(1).randbytes(5000), UNREADABLE),
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_kinds_are_refused_before_any_work(tmp_path, kind):
    content, saying = OTHER_KINDS[kind]
    write_files(tmp_path, {"good.json": CLEAN})
    for pack, name in (bytes, "in.txt"), (gzip.compress, "in"), (zstd_frame, "in.json"):
        expect_refusal(tmp_path, "good.json", content=pack(content), name=name, saying=[f"{name}: byte 0", *saying])


def test_names_that_rule_out_plain_text(tmp_path):
    expect_refusal(tmp_path, content=b"id,text\n1,a\n", name="in.csv", saying=["table", "--format text"])
    expect_refusal(tmp_path, content=b"Entry not found", saying=["line 1", "not a JSON object", "--format text"])
    expect_refusal(tmp_path, content=b"\n<!DOCTYPE html>", saying=["line 2", "download the file again"])
    expect_refusal(tmp_path, content=CLEAN[5:], name="in", saying=["line 1", "not a JSON object"])


BAD_INPUTS = {
    "cut in the data": (PACKED[:-5000], ["byte", "truncated"]),
    "cut in the trailer": (PACKED[:-3], ["truncated"]),
    "cut in the header": (PACKED[:5], ["truncated"]),
    "bad CRC": (PACKED[:-8] + bytes(4) + PACKED[-4:], ["CRC"]),
    "damage that breaks a record": (gzip.compress(LONG, 0).replace(b'"text"', b'?text"', 1), ["CRC"]),
    "junk after gzip": (PACKED + b"junk", [f"byte {len(PACKED)}", "not gzip"]),
    "cut zstd": (FRAME[:-5000], ["zstd", "truncated"]),
    "bad zstd checksum": (FRAME[:-4] + bytes(4), ["zstd", "checksum"]),
    "junk after zstd": (FRAME + b"junk", [f"byte {len(FRAME)}", "not zstd"]),
    "compressed twice": (zstd_frame(PACKED), ["one layer of gzip or zstd"]),
    "broken line": (gzip.compress(LONG + b'\n{"text": "a" "b"}\n' + LONG + b"{", 1), ["line 3002, column 14", "JSON"]),
    "cut line": (CLEAN[:-5], ["line 5", "ends inside"]),
    "pretty-printed": (b'{\n  "text": "a"\n}\n', ["line 1", "one line", "jq -c"]),
    "no text": (b'{"meta": {"text": "a"}}', ["line 1", 'no "text"', "--text_field"]),
    "another field": (b'{"id": "1", "body": "words", "url": "u"}', ['perhaps "body"']),
    "null text": (CLEAN + b'{"text": null}', ["line 6", "not a string"]),
    "deep": (b'{"a": ' + b"[" * 100_000, ["limit of 1024"]),
    "deep in an array": (b'[{"a": ' + b"[" * 100_000, ["limit of 1024"]),
    "empty": (b"", ["empty"]),
    "empty array": (b"[]", ["empty"]),
    "broken element": (array(LONG_TEXTS)[:-1] + b', {"text": a}]', [f"line 1, column {len(array(LONG_TEXTS)) + 11}"]),
    "broken pretty element": (b'[\n {"text": "a"},\n {\n  "text": "b"c"\n }\n]', ["line 4, column 14"]),
    "no comma": (b'[{"text": "a"}\n{"text": "b"}]', ["line 2, column 1", "comma"]),
    "unclosed array": (array(TEXTS)[:-1], ["no closing"]),
    "cut array": (array(TEXTS)[:-9], ["not closed", "cut short"]),
    "junk after an array": (array(TEXTS) + b"\njunk", ["line 2, column 1", "outside"]),
}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_is_one_line_and_no_output(tmp_path, case):
    content, saying = BAD_INPUTS[case]
    expect_refusal(tmp_path, "--threads", 4, content=content, saying=["in.json.gz", *saying])


def test_files_before_a_bad_one_are_finished(tmp_path):
    contents = {"a.json": LONG, "b.json": LONG + b"{", "c.json": b"{"}
    write_files(tmp_path, contents)
    assert "b.json: line 3001" in tokenize_bytes(tmp_path, "--threads", 8, *contents, status=2).stderr
    assert sorted(outputs_in(tmp_path / "out")) == ["a.bin", "a.h5"]


def around(before, mebibytes, after):
    return zstd_frame(before) + zstd_frame(b"a" * 2**20) * mebibytes + zstd_frame(after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b'{"text": "1"}\n\n{"text": "', b'"}\n{"text": "2"}'),
        (b'[{"text": "1"},\n\n{"text": "', b'"}, {"text": "2"}]'),
        (b"1\n\n", b"\nmore\n\n2"),
    ],
)
def test_a_record_over_the_limit(tmp_path, before, after):
    content = around(before, 66, after)
    expect_refusal(tmp_path, "--split=paragraph", content=content, name="in", saying=["line 3", "limit of 64.0 MiB"])
    assert (
        "bad records skipped: 1 (66.0 MiB)" in tokenize_bytes(tmp_path, "--split=paragraph", "--skip_bad", "in").stderr
    )
    assert read_documents(tmp_path / "out/in.bin") == byte_ids("12")


@full_only
def test_a_record_at_the_limit(tmp_path):
    expect_refusal(tmp_path, content=around(b"", 64, b"a\n"), name="in", saying=["limit of 64.0 MiB"])
    write_files(tmp_path, {"in": around(b"", 64, b"\n")})
    assert f"1 documents, {2**26 + 1} tokens" in tokenize_bytes(tmp_path, "in").stdout


def test_skip_bad_skips_and_counts_records(tmp_path):
    bad = [b'{"text": 1}', b'{"text": oops}', b"{}", b"42", b'{"text": "\xff"}']
    contents = {
        "lines.json": LONG + b"\n".join([*bad, b'{"text": "cut', b""]) + LONG,
        "array.json": b'[{"text": "a"},' + b",".join([*bad, b'{\n"text": "b"c"\n}', b'{"text": "d"}]']),
    }
    write_files(tmp_path, contents)
    result = tokenize_bytes(tmp_path, "--skip_bad", "--strict", "--threads=4", *contents)
    assert read_documents(tmp_path / "out/lines.bin") == byte_ids(LONG_TEXTS * 2)
    assert read_documents(tmp_path / "out/array.bin") == byte_ids("ad")
    assert "skipped 6 bad records, first: lines.json: line 3001, column 10" in result.stderr
    assert "bad records skipped: 12 " in result.stderr and "skipped 12 records" in result.stdout


def test_skip_bad_keeps_what_is_before_a_cut_and_nothing_of_a_damaged_file(tmp_path):
    cut = {"gzip.json": PACKED[:-5000], "junk.json": FRAME + b"junk", "array.json": array(TEXTS)[:-9]}
    unusable = {"crc.json": BAD_INPUTS["bad CRC"][0], "page.json": b"<html>", "empty.json": b"", "keys.json": b"{}"}
    write_files(tmp_path, cut | unusable)
    result = tokenize_bytes(tmp_path, "--skip_bad", "--threads=4", *unusable, *cut)
    whole_lines = zlib.decompressobj(31).decompress(cut["gzip.json"]).count(b"\n")
    wanted = {"gzip.bin": LONG_TEXTS[:whole_lines], "junk.bin": LONG_TEXTS, "array.bin": TEXTS[:-1]}
    assert len(outputs_in(tmp_path / "out")) == 2 * len(wanted)
    for name, texts in wanted.items():
        assert read_documents(tmp_path / "out" / name) == byte_ids(texts)
    assert all(f"skipped a file: {name}" in result.stderr for name in unusable)
    assert "files cut short: 3\n" in result.stderr and "files skipped: 4\n" in result.stderr
    assert "every input was skipped" in tokenize_bytes(tmp_path, "--skip_bad", *unusable, status=2).stderr
