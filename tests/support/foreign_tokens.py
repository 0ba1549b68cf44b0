"""Writes token files as Megatron, nanoGPT and the datasets library do."""

import struct
from itertools import chain

import numpy as np

from support import tables
from support.token_files import END, texts

MEGATRON_CODES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "f8": 6, "u2": 8, "u4": 9, "u8": 10}


def documents(name, count):
    """Ids of the byte tokenizer, with its end token."""
    return [[*text.encode(), END] for text in texts(name, count)]


def write_array(path, documents, dtype="u2"):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.array(list(chain.from_iterable(documents)), dtype).tofile(path)
    return path


def write_megatron(prefix, sequences, dtype="u2", boundaries=None, modes=False):
    """By default each sequence is a document."""
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    ends = np.array(range(len(sequences) + 1) if boundaries is None else boundaries, "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(lengths), len(ends))
    tokens = write_array(prefix.with_name(prefix.name + ".bin"), sequences, dtype)
    arrays = lengths.tobytes() + offsets.tobytes() + ends.tobytes()
    tokens.with_suffix(".idx").write_bytes(header + arrays + bytes(len(lengths) * modes))
    return prefix


def write_parquet(path, rows=None, **columns):
    tables.needs_module()
    path.parent.mkdir(parents=True, exist_ok=True)
    tables.write_parquet(path, columns, rows)
    return path


def chunks(documents, length):
    """ReLoRA's pre-tokenizer joins the documents, and drops what does not fill a last row."""
    tokens = list(chain.from_iterable(documents))
    return [tokens[at : at + length] for at in range(0, len(tokens) - length + 1, length)]


def save_as_relora(folder, **splits):
    import datasets

    tables.needs_module()
    datasets.disable_progress_bars()
    parts = {
        name: datasets.Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
        for name, rows in splits.items()
    }
    datasets.DatasetDict(parts).save_to_disk(folder, num_shards=dict.fromkeys(splits, 2))
    (folder / "args.json").write_text('{"tokenizer": "bytes"}')
    return folder
