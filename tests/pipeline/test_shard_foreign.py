"""lm-shard on Megatron's files, arrays and tables of input_ids."""

import gzip
import io
import pickle
import shutil
import struct
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest
from support.foreign_tokens import chunks, documents, save_as_relora, write_array, write_megatron, write_parquet
from support.programs import refused, run
from support.token_files import END, contents, read_ids, shard, texts, tokenize, write_bare

DOCUMENTS = documents("t", 120)


def documents_of(path):
    return [document.tolist() for document in read_ids(path)[0]]


def convert(folder, *arguments):
    """Gives the documents in their order, the bytes of a token, and the log."""
    output = folder / "out" / "train.h5"
    log = run("lm-shard", "--output", output, "--shuffle=false", *arguments).stderr
    return documents_of(output), read_ids(output)[1][0].itemsize, log


def expect_refusal(folder, *arguments, saying):
    refused("lm-shard", "--output", folder / "out" / "train.h5", *arguments, saying=saying)
    assert not (folder / "out").exists()


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_megatron_in_every_integer_type(tmp_path, dtype):
    """There are more sequences than a window of the index, and one is longer than a piece."""
    random, highest = np.random.default_rng(0), min(np.iinfo(dtype).max, 2**31 - 1)
    wanted = [[*random.integers(0, highest, n).tolist(), highest] for n in [*random.integers(0, 9, 2500), 300_000]]
    found, width, _ = convert(tmp_path, write_megatron(tmp_path / "x", wanted, dtype))
    assert found == wanted and width == (2 if highest < 2**16 else 4)


@pytest.mark.parametrize("names", [["m/a.b"], ["m/a.b.bin"], ["m/a.b.idx"], ["m/a.b.bin", "m/a.b.idx"], ["m"], ["m/*"]])
def test_megatron_by_any_name(tmp_path, names):
    write_megatron(tmp_path / "m" / "a.b", DOCUMENTS)
    found, _, log = convert(tmp_path, "--tokenizer=bytes", *(tmp_path / name for name in names))
    assert found == DOCUMENTS and "warning" not in log


@pytest.mark.parametrize("modes", [False, True])
@pytest.mark.parametrize(
    ("boundaries", "wanted"),
    [
        ([0, 2, 2, 3, 5], [[1, 2, 3], [4, 9, 5, 6]]),
        ([0, 2], [[1, 2, 3], [4, 9, 5], [6]]),
        ([0], [[1, 2], [3], [4, 9, 5], [6]]),  # Older versions of Megatron's merge leave this.
    ],
)
def test_megatrons_documents_are_kept_as_they_are(tmp_path, boundaries, wanted, modes):
    prefix = write_megatron(tmp_path / "x", [[1, 2], [3], [], [4, 9, 5], [6]], "i4", boundaries, modes)
    found, _, log = convert(tmp_path, "--eos_token_id=9", prefix)
    assert found == wanted and "none of them ends with the end token 9" in log


def patch(at, form, value):
    return lambda data: data[:at] + struct.pack(form, value) + data[at + struct.calcsize(form) :]


@pytest.mark.parametrize(
    ("suffix", "change", "saying"),
    [
        ("idx", lambda data: b"TNTIDX\0\0" + data[8:], "byte 0"),
        ("idx", lambda data: b"", "truncated"),
        ("idx", lambda data: data[:-1], "truncated"),
        ("idx", lambda data: data + b"\0", "trailing bytes"),
        ("idx", patch(9, "<q", 2), "version 2"),
        ("idx", patch(17, "B", 6), "type 6 is no integer"),
        ("idx", patch(18, "<q", 2**62), "truncated"),
        ("idx", patch(34, "<i", -1), "sequence 0 (counting from 0) has -1 tokens"),
        ("idx", patch(54, "<q", 6), "sequence 1 (counting from 0) starts at byte 6"),
        ("idx", patch(70, "<q", 1), "boundary 0 is sequence 1"),
        ("idx", patch(86, "<q", 0), "boundary 2 is sequence 0"),
        ("idx", patch(94, "<q", 4), "boundary 3 is sequence 4"),
        ("bin", lambda data: data[:-2], "truncated"),
        ("bin", lambda data: data + data, "trailing bytes"),
    ],
)
def test_damaged_megatron_files(tmp_path, suffix, change, saying):
    prefix = write_megatron(tmp_path / "x", [[1, 2], [3], [4, 5, 6]])
    path = tmp_path / f"x.{suffix}"
    path.write_bytes(change(path.read_bytes()))
    expect_refusal(tmp_path, prefix, saying=[f"{path}: ", saying])


def test_a_missing_megatron_file_is_not_passed_over(tmp_path):
    for name in "ab":
        write_megatron(tmp_path / name, DOCUMENTS)
    (tmp_path / "b.bin").unlink()
    expect_refusal(tmp_path, tmp_path, saying=["b.bin: No such file"])


@pytest.mark.parametrize(
    ("dtype", "value", "cause"),
    [("i1", -1, "no tokenizer"), ("i4", -100, "no tokenizer"), ("i8", 2**32, "no tokenizer"), ("u2", 300, "highest")],
)
def test_a_bad_id_is_refused_with_its_location(tmp_path, dtype, value, cause):
    rows = [[1, 2], [], [3, value, 4]]
    megatron = write_megatron(tmp_path / "x", rows, dtype)
    table = write_parquet(tmp_path / "x.parquet", input_ids=[np.array(row, dtype) for row in rows])
    for path, location in ((megatron, "document 2, token 1 "), (table, "row 3, token 2 ")):
        expect_refusal(tmp_path, "--tokenizer=bytes", path, saying=[path, location, f"id is {value},", cause])


@pytest.mark.parametrize(("dtype", "name"), [("u2", "uint16"), ("u4", "uint32")])
@pytest.mark.parametrize("option", [f"--eos_token_id={END}", "--tokenizer=bytes"])
def test_a_headerless_array_gives_what_llm_cs_file_does(tmp_path, dtype, name, option):
    tokens = list(chain.from_iterable(DOCUMENTS))
    arrays = [write_array(tmp_path / f"{i}.bin", [part], dtype) for i, part in enumerate((tokens[:99], tokens[99:]))]
    bare = write_bare(tmp_path / "bare.bin", tokens, "gpt2" if dtype == "u2" else "llama3")
    for folder, inputs in (("a", [f"--input_dtype={name}", *arrays]), ("b", [bare])):
        assert "warning" not in run("lm-shard", "--output", tmp_path / folder / "x.h5", option, *inputs).stderr
    assert contents(tmp_path / "a")["x-00000.bin"] == contents(tmp_path / "b")["x-00000.bin"]
    assert sorted(documents_of(tmp_path / "a" / "x.h5")) == sorted(DOCUMENTS)


@pytest.mark.parametrize("options", [[], ["--tokenizer=bytes"]])
def test_an_array_that_nothing_divides_is_one_document(tmp_path, options):
    text = [list(range(65)) * 9]
    found, _, log = convert(tmp_path, "--input_dtype=uint16", *options, write_array(tmp_path / "train.bin", text))
    assert found == text and "as one document" in log


def test_mistakes_with_headerless_arrays(tmp_path):
    path = write_array(tmp_path / "x.bin", [*DOCUMENTS[:9], [2**31]], "u4")
    last = f"token {sum(map(len, DOCUMENTS[:9]))} (counting from 0): the id is {2**31}"
    expect_refusal(tmp_path, "--input_dtype=uint32", write_array(tmp_path / "odd.bin", [[1, 2, 3]]), saying=["6 bytes"])
    assert last in run("lm-shard", "--output", tmp_path / "y.h5", "--input_dtype=uint32", path, status=2).stderr
    write_array(path, DOCUMENTS, "u4")
    expect_refusal(tmp_path, path, saying=["--input_dtype uint32"])
    expect_refusal(tmp_path, "--input_dtype=uint32", "--eos_token_id=999", path, saying=["never occurs"])
    assert "looks like an array of uint32" in convert(tmp_path, "--input_dtype=uint16", path)[2]


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(array), version)
    return file.getvalue()


@pytest.mark.parametrize(
    ("dtype", "version", "options"),
    [("u2", (1, 0), []), ("u2", (2, 0), ["--input_dtype=uint32"]), ("i4", (3, 0), []), ("i8", (1, 0), [])],
)
def test_numpys_arrays_are_read_by_their_headers(tmp_path, dtype, version, options):
    """Like build-nanogpt, this cuts the files within a document."""
    (tmp_path / "in").mkdir()
    for i, part in enumerate(np.split(np.concatenate(DOCUMENTS).astype(dtype), [99, 99])):
        (tmp_path / "in" / f"{i}.npy").write_bytes(npy(part, version))
    found, width, _ = convert(tmp_path, f"--eos_token_id={END}", *options, tmp_path / "in")
    assert found == DOCUMENTS and width == min(np.dtype(dtype).itemsize, 4)


def test_the_content_of_a_file_counts_and_not_its_name(tmp_path):
    write_array(tmp_path / "dolma.npy", DOCUMENTS)
    (tmp_path / "numpy.bin").write_bytes(npy(np.concatenate(DOCUMENTS)))
    write_parquet(tmp_path / "parquet.bin", input_ids=DOCUMENTS)
    for name in ("dolma.npy", "numpy.bin", "parquet.bin"):
        assert convert(tmp_path, "--input_dtype=uint16", f"--eos_token_id={END}", tmp_path / name)[0] == DOCUMENTS


NO_ARRAYS_OF_TOKENS = {
    "cut.npy": (npy([1, 2, 3])[:-8], "truncated"),
    "header.npy": (npy([1, 2, 3])[:20], "truncated"),
    "two.npy": (npy([1, 2, 3]) * 2, "trailing bytes"),
    "matrix.npy": (npy([[1, 2], [3, 4]]), "ravel()"),
    "real.npy": (npy([1.0]), "no little-endian integer"),
    "swapped.npy": (npy(np.array([1], ">u2")), "no little-endian integer"),
    "packed.bin": (gzip.compress(bytes(100)), "gzip"),
    "x.npz": (b"PK\3\4" + bytes(60), "zip archive"),
    "meta.pkl": (pickle.dumps({"vocab_size": 65}), "pickle"),
    "input.txt": ("Größe\n".encode() * 100, "holds text"),
    "pointer.bin": (b"version https://git-lfs.github.com/spec/v1\n\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", NO_ARRAYS_OF_TOKENS)
def test_input_dtype_takes_no_other_format_for_tokens(tmp_path, name):
    content, saying = NO_ARRAYS_OF_TOKENS[name]
    (tmp_path / name).write_bytes(content)
    expect_refusal(tmp_path, "--input_dtype=uint16", tmp_path / name, saying=[f"{name}: ", saying])


def test_reloras_rows_are_documents_or_are_joined(tmp_path):
    rows, held_out = chunks(DOCUMENTS, 32), chunks(documents("v", 20), 32)
    saved = save_as_relora(tmp_path / "saved", train=rows, validation=held_out)
    shutil.copy(next((saved / "validation").glob("*.arrow")), saved / "train" / "cache-0123.arrow")
    found, width, log = convert(tmp_path, saved)
    assert found == rows and width == 2 and "the train split" in log and "chunks of 32 tokens" in log
    assert convert(tmp_path, saved / "validation")[0] == held_out
    refused("lm-shard", "--output", tmp_path / "x.h5", "--join_rows", saved / "train", saying=["--join_rows needs"])
    joined = convert(tmp_path, "--join_rows", "--tokenizer=bytes", saved)[0]
    assert joined[:-1] == DOCUMENTS[: len(joined) - 1] and len(joined) > 100
    assert list(chain.from_iterable(joined)) == list(chain.from_iterable(rows))


@pytest.mark.parametrize("mask_type", [pa.int8(), pa.bool_()])
def test_only_the_mask_tells_padding(tmp_path, mask_type):
    ids = [[1, 2, END, END], [END, END, 3, END], [END] * 4, [4, -100, 5, -100]]
    mask = pa.array([[1, 1, 1, 0], [0, 0, 1, 1], [0] * 4, [1, 0, 1, 0]]).cast(pa.list_(mask_type))
    write_parquet(tmp_path / "t" / "a.parquet", input_ids=pa.array(ids, pa.list_(pa.int32(), 4)), attention_mask=mask)
    write_parquet(tmp_path / "t" / "b.parquet", text=["b"], input_ids=[[70_000, END, END]])
    (tmp_path / "t" / "README.md").write_text("Tokens")
    found, width, _ = convert(tmp_path, tmp_path / "t")
    assert found == [[1, 2, END], [3, END], [4, 5], [70_000, END, END]] and width == 4


def test_a_row_may_be_longer_than_a_piece(tmp_path):
    rows = [[1], list(range(300_000)), [2]]
    assert convert(tmp_path, write_parquet(tmp_path / "x.parquet", input_ids=rows))[0] == rows


@pytest.mark.parametrize(
    ("columns", "saying"),
    [
        ({"text": ["a"]}, "lm-tokenize takes text"),
        ({"input_ids": [[1.5]]}, "input_ids"),
        ({"input_ids": [[1], None]}, "row 2: input_ids is null"),
        ({"input_ids": [[1], [2, None]]}, "row 2: input_ids is null or holds a null"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "row 1: has 2 input_ids, but its attention_mask has 1"),
        ({"input_ids": [[1]], "attention_mask": [[0]]}, "no documents"),
    ],
)
def test_bad_tables(tmp_path, columns, saying):
    path = write_parquet(tmp_path / "x.parquet", **columns)
    expect_refusal(tmp_path, path, saying=[path, saying])


def test_all_formats_mix_and_split_as_our_own_files_do(tmp_path):
    names = "abcd"
    ours = [tokenize(tmp_path / f"{name}.bin", texts(name, 90)) for name in names]
    theirs = [
        ours[0],
        write_megatron(tmp_path / "megatron", documents("b", 90), "i8"),
        write_array(tmp_path / "array.bin", documents("c", 90)),
        write_parquet(tmp_path / "x.parquet", 7, input_ids=documents("d", 90)),
    ]
    options = ["--weights=1,2,3,4", "--tokens=40K", "--max_epochs=4", "--val_share=0.1", "--tokenizer=bytes"]
    for name, inputs in (("ours", ours), ("theirs", ["--input_dtype=uint16", *theirs])):
        shard("--output", tmp_path / name / "t.h5", "--val_output", tmp_path / name / "v.h5", *options, *inputs)
    for split in ("t.h5", "v.h5"):
        assert documents_of(tmp_path / "theirs" / split) == documents_of(tmp_path / "ours" / split)


def test_tables_overlap_by_their_content_and_not_by_their_shape(small, tmp_path):
    """Both splits' files have one size, and the same offsets at their start and mask at their end."""
    rows = chunks(documents("t", 800), 4)
    saved = save_as_relora(tmp_path / "saved", train=rows[:8000], test=rows[8000:16000])
    for name, split in (("a", "train"), ("b", "test"), ("c", "train")):
        shard("--output", tmp_path / f"{name}.h5", "--seed", ord(name), saved / split)
    options = {"data_path": tmp_path / "a.h5", "num_training_steps": 1, "warmup_steps": 0, "eval_max_tokens": 99}
    small.refuse(tmp_path / "run", ["shares a source file"], val_data_path=tmp_path / "c.h5", **options)
    small.train(tmp_path / "run", val_data_path=tmp_path / "b.h5", **options)
