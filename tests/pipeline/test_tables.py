"""Parquet and Arrow files, as pyarrow and datasets write them, give what the same text gives as JSON Lines."""

import gzip
import json
import random
import shutil
import subprocess

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.programs import BUILD, ENVIRONMENT, FULL, refused, run
from support.questions import HELLASWAG, VARIANTS, choose
from support.tables import ARROW_MODULE, WRITERS, needs_module, write_arrow_file, write_arrow_stream, write_parquet
from support.tokenizing import (
    byte_ids,
    expect_refusal,
    json_lines,
    many_texts,
    outputs_in,
    peak_mebibytes,
    read_documents,
    tokenize_bytes,
)

ODD = [
    "",
    " \n\nmargins stay\r\n",
    "\ufeffmark",
    "a\0b",
    '"\\',
    "Zoë 日本語 😀",
    "again",
    "again",
    "long " * 70_000,
    "",
]
TEXTS = [*many_texts(1, 150), *ODD, *many_texts(2, 150)]
IDS = byte_ids(TEXTS)
each_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@pytest.fixture(autouse=True)
def module():
    needs_module()


def among_other_columns(texts):
    """Leaves that come before the text, some of which are called "text" too, shift its index in Parquet."""
    rows = range(len(texts))
    meta = [{"text": "no", "tags": [str(i)] * (i % 3), "more": {"score": i / 2}} for i in rows]
    kinds = pa.array(["a", "b", None][i % 3] for i in rows).dictionary_encode()
    return {"meta": meta, "kind": kinds, "text": texts, "ids": [[i, i] for i in rows]}


def content_of(write, folder, table, **options):
    write(folder / "made", table, **options)
    return (folder / "made").read_bytes()


def with_raw_bytes(values):
    """A column of strings, which need not be UTF-8."""
    return {"text": pa.array(values, pa.binary()).view(pa.string())}


def test_the_usual_variety(tmp_path):
    plain, delta = {"use_dictionary": False}, ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"]
    parquet = [{"compression": codec} for codec in ("none", "snappy", "zstd", "gzip", "lz4", "brotli")]
    parquet += [plain | {"column_encoding": {"text": encoding}, "data_page_version": "2.0"} for encoding in delta]
    parquet += [plain | {"data_page_size": 999, "write_batch_size": 7, "write_page_checksum": True}]
    parquet += [{"dictionary_pagesize_limit": 999, "write_batch_size": 7}, {"version": "1.0", "store_schema": False}]
    parquet += [options | {"compression": "gzip"} for options in parquet[-4:-1]]  # ISA-L inflates these pages.
    cases = [(write_parquet, among_other_columns(TEXTS), options) for options in parquet]
    for write in write_arrow_file, write_arrow_stream:
        cases += [(write, among_other_columns(TEXTS), {"compression": codec}) for codec in (None, "lz4", "zstd")]
    columns = [pa.array(TEXTS, kind) for kind in (pa.large_string(), pa.string_view(), pa.binary())]
    columns += [pa.array(TEXTS).dictionary_encode(), pa.array(["cut off", *TEXTS])[1:]]
    required = pa.table({"text": TEXTS}, pa.schema([pa.field("text", pa.string(), nullable=False)]))
    for write in WRITERS.values():
        cases += [(write, table, {}) for table in [*map(among_other_columns, columns), required]]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/lines.jsonl").write_bytes(json_lines(TEXTS))
    for number, (write, table, options) in enumerate(cases):
        for rows in None, 37:
            write(tmp_path / f"in/{number}-{rows}", table, rows, **options)
    tokenize_bytes(tmp_path, "in")
    outputs = list(tmp_path.glob("out/*.bin"))
    assert len(outputs) == 2 * len(cases) + 1
    assert [path.name for path in outputs if read_documents(path) != IDS] == []


def test_a_damaged_gzip_page(tmp_path):
    content = bytearray(content_of(write_parquet, tmp_path, {"text": many_texts(1, 150)}, compression="gzip"))
    content[content.index(b"\x1f\x8b\x08") + 200] ^= 1
    expect_refusal(tmp_path, content=bytes(content), saying=["the Parquet data is damaged"])


def test_a_stream_through_a_pipe_or_gzip(tmp_path):
    content = content_of(write_arrow_stream, tmp_path, among_other_columns(TEXTS), rows=50)
    (tmp_path / "x.arrow.gz").write_bytes(gzip.compress(content, 1))
    with subprocess.Popen(["cat", tmp_path / "made"], stdout=subprocess.PIPE) as cat:
        tokenize_bytes(tmp_path, "x.arrow.gz", "-", stdin=cat.stdout)
    assert read_documents(tmp_path / "out/x.bin") == read_documents(tmp_path / "out/stdin.bin") == IDS
    assert "1 already finished" in tokenize_bytes(tmp_path, "x.arrow.gz").stdout
    shutil.rmtree(tmp_path / "out")
    expect_refusal(tmp_path, content=gzip.compress(content[:-999], 1), saying=["Arrow stream is truncated"])
    expect_refusal(tmp_path, content=gzip.compress(content, 1)[:-8] + bytes(8), saying=["CRC"])


def test_parquet_needs_a_file(tmp_path):
    content = content_of(write_parquet, tmp_path, {"text": TEXTS})
    expect_refusal(tmp_path, content=gzip.compress(content, 1), saying=["is Parquet", "unpack it"])
    refused(
        "lm-tokenize", "--tokenizer=bytes", "--output=out", "-", input="PAR1 and more", saying=["pipe"], cwd=tmp_path
    )
    with (tmp_path / "made").open("rb") as file:
        tokenize_bytes(tmp_path, stdin=file)
    assert read_documents(tmp_path / "out/stdin.bin") == IDS


@each_format
def test_each_fault_gets_one_line_and_no_output(tmp_path, write):
    def expect(content, *saying, options=()):
        expect_refusal(tmp_path, *options, content=content, name="in.parquet", saying=["in.parquet: ", *saying])
        assert not list(tmp_path.glob("out/.*"))

    def made(table):
        return content_of(write, tmp_path, table, rows=50)

    expect(made({"text": [*TEXTS, None, "a"]}), f'row {len(TEXTS) + 1}: "text" is null', "--skip_bad")
    expect(made({"text": pa.array(["a", None]).dictionary_encode()}), 'row 2: "text" is null')
    expect(made({"id": [1], "body\n": ["a"]}), 'no column "text"', '"id", "body?"', "--text_field")
    expect(made({"text": [1], "body": ["a"]}), '"text" holds int64, not strings', '"body"')
    expect(made({"text": [["a"]]}), '"text" holds list<', "not strings")
    expect(made({"text": pa.array([], pa.string())}), "no rows")
    expect(made(with_raw_bytes([b"a", b"\n\xff"])), "row 2: invalid UTF-8", options=["--strict"])
    expect(made(with_raw_bytes([b"a", *["\nПривет, мир".encode("cp1251")] * 9])), "row 2: the text is not UTF-8")
    expect(made({"text": ["a", "b" * (2**26 + 1)]}), "row 2: the record is longer than the limit")
    whole = made({"text": TEXTS})
    for kept in 8, len(whole) // 2, len(whole) - 8, len(whole) - 1:
        expect(whole[:kept], f"byte {kept}: ", "truncated", "again")


@pytest.mark.parametrize("content", [b"", b"Entry not found", b"PAR"])
def test_a_failed_download_is_not_plain_text(tmp_path, content):
    expect_refusal(tmp_path, content=content, name="in.parquet", saying=["not the Parquet or Arrow", "download"])


@each_format
def test_flaws_count_as_in_json(tmp_path, write):
    values = [b"a", None, b"", b"b\xffc", b"\xed\xa0\x80", None, b"d"]
    write(tmp_path / "table", with_raw_bytes(values), 2)
    lines = [b'{"text": %s}\n' % (b"null" if value is None else b'"%s"' % value) for value in values]
    (tmp_path / "lines").write_bytes(b"".join(lines))
    write(tmp_path / "empty", {"text": pa.array([], pa.string())})
    for options, documents, skipped in ([], 5, 4), (["--strict"], 3, 8):
        summary = tokenize_bytes(tmp_path, "--skip_bad", *options, "table", "lines", "empty").stdout
        found = read_documents(tmp_path / "out/table.bin")
        assert found == read_documents(tmp_path / "out/lines.bin") and len(found) == documents
        assert f"skipped {skipped} records, 1 files" in summary


def test_skip_bad_keeps_a_streams_whole_batches(tmp_path):
    content = content_of(write_arrow_stream, tmp_path, {"text": TEXTS}, rows=100)
    expect_refusal(tmp_path, content=content * 2, saying=["followed by something else"])
    (tmp_path / "x.arrow").write_bytes(content[:-99])
    assert "the ends of 1" in tokenize_bytes(tmp_path, "--skip_bad", "x.arrow").stdout
    assert read_documents(tmp_path / "out/x.bin") == IDS[:300]


@each_format
def test_damage_anywhere_is_survived(tmp_path, write):
    texts = [text[:20] for text in TEXTS[:9]]
    columns = [pa.array(texts), pa.array(texts, pa.string_view()), pa.array(texts).dictionary_encode()]
    contents = [content_of(write, tmp_path, {"n": [[1]] * 9, "text": column}, rows=5) for column in columns]
    draw, count = random.Random(1), 3000 if FULL else 150
    for number in range(count):
        content = bytearray(draw.choice(contents))
        content[draw.randrange(8, len(content))] ^= 1 << draw.randrange(8)
        (tmp_path / f"in-{number}").write_bytes(content)
    result = tokenize_bytes(tmp_path, "--skip_bad", *(f"in-{number}" for number in range(count)))
    dropped = result.stderr.count("skipped a file: in-")
    assert dropped > count // 20 and dropped + len(list(tmp_path.glob("out/*.bin"))) == count


def test_only_the_wanted_column_is_read(tmp_path):
    """Nor does a rerun look at the others."""
    path = tmp_path / "x.parquet"

    def write(texts):
        write_parquet(path, {"other": TEXTS, "body": texts}, compression="none", use_dictionary=False)

    write(TEXTS)
    tokenize_bytes(tmp_path, "--text_field=body", path)
    size = pq.read_metadata(path).row_group(0).column(0).total_compressed_size
    path.write_bytes(b"PAR1" + b"\xff" * size + path.read_bytes()[4 + size :])
    assert "1 already finished" in tokenize_bytes(tmp_path, "--text_field=body", path).stdout
    tokenize_bytes(tmp_path, "--text_field=body", "--force", path)
    assert read_documents(tmp_path / "out/x.bin") == IDS
    write(TEXTS[::-1])
    assert "already" not in tokenize_bytes(tmp_path, "--text_field=body", path).stdout
    assert read_documents(tmp_path / "out/x.bin") == IDS[::-1]


@each_format
def test_any_division_gives_the_same_bytes(tmp_path, write):
    draw = random.Random(3)
    texts = [*[None] * 1400, *(draw.randbytes(draw.randrange(500)).hex() for _ in range(9000)), None, "last"]
    write(tmp_path / "a", {"text": texts}, 700)
    write(tmp_path / "b", {"text": TEXTS})
    (tmp_path / "c").write_bytes(json_lines(TEXTS))

    def divided(output, *options, **launch):
        summaries = tokenize_bytes(tmp_path, "--skip_bad", *options, "a", "b", "c", output=output, **launch).stdout
        return summaries, outputs_in(tmp_path / output)

    _, expected = divided("one", "--threads=1")
    assert read_documents(tmp_path / "one/a.bin") == byte_ids(text for text in texts if text is not None)
    assert divided("threads", "--threads=64")[1] == expected
    summaries, found = divided("ranks", "--threads=1", ranks=7)
    assert found == expected and summaries.count(" 0 documents") == 2  # Three ranks share a, and b has one row group.
    summaries, found = divided("ranks", "--threads=1", ranks=4)
    assert found == expected and summaries.count("1 already finished") == 3

    def task(number, tasks):
        summary = tokenize_bytes(tmp_path, "--skip_bad", f"--task={number}", f"--tasks={tasks}", "a", output="tasks")
        return "joins their parts" not in summary.stdout, [path.name for path in tmp_path.glob("tasks/[!.]*.bin")]

    for number, tasks in (0, 2), (0, 8), (6, 8), (0, 8), (7, 8), (4, 8):  # An earlier division leaves parts behind.
        assert task(number, tasks) == (False, [])
    assert task(5, 8) == (True, ["a.bin"])
    assert outputs_in(tmp_path / "tasks") == {name: expected[name] for name in ("a.bin", "a.h5")}


def test_faults_of_a_divided_file(tmp_path):
    texts = [random.Random(seed).randbytes(5000).hex() for seed in range(400)]
    write_parquet(tmp_path / "a.parquet", {"text": [*texts, None]}, 40)
    write_parquet(tmp_path / "nulls.parquet", {"text": pa.array([None] * 4, pa.string())}, 2)
    arguments = ["lm-tokenize", "--tokenizer=bytes", "--output=out"]
    log = tokenize_bytes(tmp_path, "--text_field=body", "a.parquet", ranks=3, status=2).stderr
    assert log.count("no column") == 1
    refused(*arguments, "--threads=32", "a.parquet", saying=["row 401"], cwd=tmp_path)
    assert outputs_in(tmp_path / "out") == {}
    refused(*arguments, "--task=1", "--tasks=2", "a.parquet", saying=["row 401"], cwd=tmp_path)
    tokenize_bytes(tmp_path, "--skip_bad", "--task=0", "--tasks=2", "nulls.parquet")
    log = tokenize_bytes(tmp_path, "--skip_bad", "--task=1", "--tasks=2", "nulls.parquet", status=2).stderr
    assert "no row holds a document" in log and outputs_in(tmp_path / "out") == {}


@each_format
def test_memory_does_not_grow_with_one_huge_group(tmp_path, write):
    piece, peaks = pa.array(many_texts(4, 8000)), []
    for copies in 2, 20:
        write(tmp_path / "x", {"text": pa.concat_arrays([piece] * copies), "id": range(8000 * copies)}, 10**6)
        peaks.append(peak_mebibytes(tmp_path, 2, 8000 * copies))
    assert peaks[1] < peaks[0] + 20, peaks


def test_a_snapshot_of_the_hubs_cache(tmp_path):
    names = [
        "en/train-0.parquet",
        "de/train-0.parquet",
        "x.parquet",
        "x.arrow",
        "README.md",
        "_metadata",
        "cache-0a.arrow",
    ]
    (tmp_path / "blobs").mkdir()
    for number, name in enumerate(names):
        datasets.Dataset.from_dict({"text": [name]}).to_parquet(tmp_path / f"blobs/{number}")
        (tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / f"blobs/{number}")
    tokenize_bytes(tmp_path, "snapshot")
    found = {path.stem: read_documents(path) for path in tmp_path.glob("out/*.bin")}
    stems = ["en-train-0", "de-train-0", "x.parquet", "x.arrow"]
    assert found == {stem: byte_ids([name]) for stem, name in zip(stems, names, strict=False)}


def test_folders_of_save_to_disk(tmp_path):
    dataset = datasets.Dataset.from_dict({"n": range(len(TEXTS)), "text": TEXTS})
    datasets.DatasetDict(test=dataset.select([0]), train=dataset).save_to_disk(
        tmp_path / "two", num_shards={"train": 3}
    )
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "one")
    datasets.load_from_disk(tmp_path / "two/train").map(lambda row: {"text": "cached"})
    assert list(tmp_path.glob("two/train/cache-*.arrow"))
    arguments = ["lm-tokenize", "--tokenizer=bytes", "--output=out"]
    refused(*arguments, "two", saying=["DatasetDict", "test, train", "such as two/train"], cwd=tmp_path)
    tokenize_bytes(tmp_path, "two/train")
    assert [ids for path in sorted(tmp_path.glob("out/*.bin")) for ids in read_documents(path)] == IDS
    tokenize_bytes(tmp_path, "one", output="single")
    assert read_documents(tmp_path / "single/train-data-00000-of-00001.bin") == IDS
    (tmp_path / "two/train/data-00001-of-00003.arrow").unlink()
    refused(*arguments, "two/train", saying=["data-00001-of-00003.arrow: is missing"], cwd=tmp_path)
    (tmp_path / "two/train/state.json").write_text('{"_data_files": [{"filename": "../test/x"}]}')
    refused(*arguments, "two/train", saying=["state.json: entry 1"], cwd=tmp_path)
    (tmp_path / "two/train/state.json").write_text('{"_data_files": [{"filen')
    refused(*arguments, "two/train", saying=["state.json"], cwd=tmp_path)


def save_in_reverse(dataset, folder):
    """Its state.json lists the files against the order of their names."""
    dataset.save_to_disk(folder, num_shards=2)
    state = json.loads((folder / "state.json").read_text())
    first, second = (folder / entry["filename"] for entry in state["_data_files"])
    state["_data_files"][0]["filename"] = first.rename(folder / "z.arrow").name
    assert second.exists()
    (folder / "state.json").write_text(json.dumps(state))


def test_training_a_tokenizer_and_scoring_text(finished, tmp_path):
    texts = [text[:99] for text in TEXTS[140:170]]
    (tmp_path / "lines").write_bytes(json_lines(texts))
    write_parquet(tmp_path / "parquet", among_other_columns(texts), 7)
    write_arrow_file(tmp_path / "arrow", among_other_columns(texts), 7)
    save_in_reverse(datasets.Dataset.from_dict({"text": texts}), tmp_path / "saved")
    results = []
    for name in "lines", "parquet", "arrow", "saved":
        run("lm-tokenize", "train", "--vocab_size=300", f"--output={name}-bpe", name, cwd=tmp_path)
        scoring = ["--checkpoint", finished, "--layout=pack", "--max_length=32", "--threads=1", "--json"]
        score = json.loads(run("lm-eval", *scoring, "--data_path", name, cwd=tmp_path).stdout)
        results.append((score, (tmp_path / f"{name}-bpe/tokenizer.json").read_text()))
    assert results[1:] == results[:1] * 3


QUESTIONS = {
    "HellaSwag": [item.record | {"label": str(item.label)} for item in HELLASWAG],
    "ARC": [VARIANTS[5].record | {"id": f"made-up-{key}", "answerKey": key} for key in "BC"],
    "PIQA": [VARIANTS[9].record | {"label": label} for label in (1, 0)],
    "MMLU": [VARIANTS[3].record | {"subject": 'a "b"\n', "answer": answer} for answer in (1, 2)],
    "named options": [VARIANTS[4].record, VARIANTS[4].record | {"options": {"A": "x", "C": "y"}}],
    "a list of structs": [VARIANTS[6].record] * 2,
}


@pytest.mark.parametrize("task", QUESTIONS)
def test_questions(finished, tmp_path, task):
    (tmp_path / "lines").write_text("".join(json.dumps(record) + "\n" for record in QUESTIONS[task]))
    dataset = datasets.Dataset.from_list([record | {"image": b"\xff", "weight": 0.5} for record in QUESTIONS[task]])
    if task == "MMLU":
        dataset = dataset.cast_column("answer", datasets.ClassLabel(names=[*"ABCD"]))
    dataset.to_parquet(tmp_path / "parquet", batch_size=1)
    save_in_reverse(dataset, tmp_path / "saved")
    assert choose(finished, tmp_path / "parquet") == choose(finished, tmp_path / "lines")
    assert choose(finished, tmp_path / "saved") == choose(finished, tmp_path / "lines")


def test_a_bad_question_is_named_by_its_row(finished, tmp_path):
    good = QUESTIONS["PIQA"][0]
    write_parquet(tmp_path / "x.parquet", pa.Table.from_pylist([good, good | {"label": None}]))
    arguments = ["choices", "--checkpoint", finished, "--data_path", tmp_path / "x.parquet"]
    refused("lm-eval", *arguments, saying=["x.parquet: row 2: ", "no answer"])


def test_without_the_module_the_message_gives_the_remedy(tmp_path):
    """It is no fault of the file, so --skip_bad does not excuse it."""
    write_parquet(tmp_path / "x.parquet", {"text": ["a"]})
    (tmp_path / "bin").mkdir()
    program = shutil.copy(BUILD / "bin/lm-tokenize", tmp_path / "bin")

    def complaint():
        words = [program, "--tokenizer=bytes", "--output=out", "--skip_bad", "x.parquet"]
        result = subprocess.run(words, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
        (line,) = result.stderr.splitlines()
        assert result.returncode == 1 and "x.parquet: " in line
        return line

    assert f"{ARROW_MODULE} is missing; run scripts/setup.sh" in complaint()
    (tmp_path / "lib").mkdir()
    (tmp_path / ARROW_MODULE).write_text("not a library")
    assert "LD_LIBRARY_PATH" in complaint()
