"""The same documents twice: as a token file for the programs, and as lists of ids for a reference."""

import gzip
import json
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from support.programs import run
from support.tokenizing import json_lines


@dataclass
class Sample:
    path: Path
    documents: list[list[int]]
    texts: list[str] | None = None


def tokenize_leading_documents(c4_file, count, tokenizer, folder, skip=0):
    """Runs lm-tokenize on the first `count` documents after `skip`. Returns its token file and their texts."""
    with gzip.open(c4_file, "rb") as file:
        lines = list(islice(file, skip, skip + count))
    source = folder / "sample.json.gz"
    source.write_bytes(gzip.compress(b"".join(lines), compresslevel=1))
    run("lm-tokenize", "--tokenizer", tokenizer, "--output", folder, source)
    return folder / "sample.bin", [json.loads(line)["text"] for line in lines]


def c4_sample(c4_file, count, tokenizer, folder, skip=0):
    """For a tokenizer that appends its own end token, as T5's does. The lists come from Hugging Face's library."""
    path, texts = tokenize_leading_documents(c4_file, count, tokenizer, folder, skip)
    reference = Tokenizer.from_file(str(tokenizer / "tokenizer.json" if tokenizer.is_dir() else tokenizer))
    documents = [encoding.ids for encoding in reference.encode_batch(texts)]
    assert read_tokens(path) == list(chain.from_iterable(documents)), "the two tokenizers disagree"
    return Sample(path, documents, texts)


def byte_sample(texts, folder):
    """In the built-in tokenizer's ids."""
    (folder / "sample.jsonl").write_bytes(json_lines(texts))
    run("lm-tokenize", "--tokenizer", "bytes", "--output", folder, folder / "sample.jsonl")
    return Sample(folder / "sample.bin", [[*text.encode(), 256] for text in texts], texts)


def read_tokens(path):
    magic = int(np.fromfile(path, "<i4", count=1)[0])
    return np.fromfile(path, {20240520: "<u2", 20240801: "<u4"}[magic], offset=1024).tolist()


def bare_sample(path, tokens):
    """Writes a token file that has no index and no tokenizer."""
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, "<u2").tobytes())
    return Sample(path, [list(tokens)])
