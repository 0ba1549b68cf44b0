"""Writes lm-tokenize's inputs and reads its outputs."""

import ctypes
import json
import random
import sys

import h5py
import numpy as np

from support.programs import ENVIRONMENT, refused, run


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def byte_ids(texts):
    """What the tokenizer `bytes` makes of them."""
    return [[*text.encode(), 256] for text in texts]


def many_texts(seed, count):
    draw = random.Random(seed)
    return [draw.randbytes(draw.randrange(600)).hex(" ", 3) for _ in range(count)]


def zstd_frame(content):
    """With a checksum. The library is the one that lm-tokenize links."""
    library, checksum_flag = ctypes.CDLL("libzstd.so.1"), 201
    library.ZSTD_createCCtx.restype = ctypes.c_void_p
    context, frame = ctypes.c_void_p(library.ZSTD_createCCtx()), ctypes.create_string_buffer(2 * len(content) + 99)
    library.ZSTD_CCtx_setParameter(context, checksum_flag, 1)
    size = library.ZSTD_compress2(context, frame, ctypes.c_size_t(len(frame)), content, ctypes.c_size_t(len(content)))
    library.ZSTD_freeCCtx(context)
    return frame.raw[:size]


def write_files(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read_documents(bin_path):
    """The ids of each document."""
    magic = np.fromfile(bin_path, "<i4", 1)[0]
    tokens = np.fromfile(bin_path, {20240520: "<u2", 20240801: "<u4"}[magic], offset=1024).tolist()
    with h5py.File(bin_path.with_suffix(".h5")) as index:
        offsets = index["document_offsets"][:].tolist()
    assert offsets[0] == 0 and offsets[-1] == len(tokens)
    return [tokens[start:end] for start, end in zip(offsets, offsets[1:], strict=False)]


def tokenize(folder, tokenizer, content, *options, name="input.jsonl"):
    """The ids of each document in `content`, the bytes of an input file."""
    (folder / name).write_bytes(content)
    run("lm-tokenize", "--tokenizer", tokenizer, "--output", folder / "tokens", *options, folder / name)
    return read_documents(folder / "tokens" / "input.bin")


def tokenize_bytes(folder, *arguments, output="out", **options):
    """Runs in `folder`, with the tokenizer `bytes`."""
    return run("lm-tokenize", "--tokenizer", "bytes", "--output", output, *arguments, cwd=folder, **options)


def expect_refusal(folder, *options, saying, content=b'{"text": "a"}', tokenizer="bytes", name="in.json.gz"):
    """One line, and no output."""
    (folder / name).write_bytes(content)
    refused("lm-tokenize", "--tokenizer", tokenizer, "--output", "out", *options, name, saying=saying, cwd=folder)
    assert not list(folder.glob("out/*"))


def outputs_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def peak_mebibytes(folder, threads, documents):
    """Of lm-tokenize on the file `x`."""
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    arguments = ["--tokenizer=bytes", "--output=out", f"--threads={threads}", "--force", "x"]
    unheld = {"ASAN_OPTIONS": ENVIRONMENT.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=0"}
    result = run("lm-tokenize", *arguments, cwd=folder, prefix=[sys.executable, "-c", measure], env=unheld)
    assert f" {documents} documents" in result.stdout
    return int(result.stdout.split()[-1]) / 1024
