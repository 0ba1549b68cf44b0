"""usage: python peer_tokenizers.py tokenize|train JOB

One pass of another tokenizer from .json.gz to .bin, through its fastest interface, in a process of its own so that
no cache is warm. It prints its times, and leaves each document's length beside the .bin.
"""

import base64
import gzip
import json
import os
import sys
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np

BATCH = 1000
GPT2_PATTERN = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""


class Peer:
    """The constructor imports, and converts tokenizer.json to what the peer's users would have. It is not timed."""

    def __init__(self, job):
        self.path, self.prefix, self.end = job["tokenizer"], job["prefix"], job["end"]
        self.encoding_seconds = 0

    def frame(self, ids):
        return np.append(ids, self.end)

    def batches(self, files):
        """The tokens and the lengths of some documents at a time."""
        for file in files:
            with gzip.open(file) as lines:
                while texts := [json.loads(line)["text"] for line in islice(lines, BATCH)]:
                    start = perf_counter()
                    documents = self.encode(texts)
                    self.encoding_seconds += perf_counter() - start
                    framed = [self.frame(ids) for ids in documents]
                    yield np.concatenate(framed, dtype=np.int64), [len(ids) for ids in framed]


class HuggingFace(Peer):
    package = "tokenizers"

    def __init__(self, job):
        super().__init__(job)
        from tokenizers import Tokenizer

        self.library = Tokenizer

    def load(self):
        self.tokenizer = self.library.from_file(self.path)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def encode(self, texts):
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]

    def frame(self, ids):
        return ids if ids[-1:] == [self.end] else [*ids, self.end]


class SentencePiece(Peer):
    package = "sentencepiece"

    def __init__(self, job):
        super().__init__(job)
        from sentencepiece import SentencePieceProcessor
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        file = json.loads(Path(self.path).read_bytes())
        special = {token["id"] for token in file["added_tokens"]}
        model, kinds = ModelProto(), ModelProto.SentencePiece
        for number, (piece, score) in enumerate(file["model"]["vocab"]):
            kind = kinds.CONTROL if number in special else kinds.NORMAL
            model.pieces.add(
                piece=piece, score=score, type=kinds.UNKNOWN if number == file["model"]["unk_id"] else kind
            )
        normalizer = file["normalizer"].get("normalizers", [file["normalizer"]])[0]
        model.normalizer_spec.precompiled_charsmap = base64.b64decode(normalizer["precompiled_charsmap"])
        self.library, self.model = SentencePieceProcessor, model.SerializeToString()

    def load(self):
        self.tokenizer = self.library(model_proto=self.model)

    def encode(self, texts):
        return self.tokenizer.encode(texts, return_type="numpy", num_threads=1)


class Tiktoken(Peer):
    package = "tiktoken"

    def __init__(self, job):
        super().__init__(job)
        from tiktoken import Encoding

        visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
        hidden = sorted(set(range(256)) - set(visible))
        byte_of = {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}
        file = json.loads(Path(self.path).read_bytes())
        self.special = {token["content"]: token["id"] for token in file["added_tokens"]}
        ordinary = (item for item in file["model"]["vocab"].items() if item[0] not in self.special)
        self.library, self.ranks = Encoding, {bytes(map(byte_of.get, text)): rank for text, rank in ordinary}

    def load(self):
        self.tokenizer = self.library(
            "gpt2", pat_str=GPT2_PATTERN, mergeable_ranks=self.ranks, special_tokens=self.special
        )

    def encode(self, texts):
        return [self.tokenizer.encode_to_numpy(text, allowed_special="all") for text in texts]


class Gigatoken(Peer):
    package = "gigatoken"

    def __init__(self, job):
        super().__init__(job)
        import awkward  # noqa: F401 (it would be imported in the timed part)
        import gigatoken

        self.library = gigatoken

    def load(self):
        try:
            self.tokenizer = self.library.Tokenizer.from_json(Path(self.path).read_bytes())
        except RuntimeError as error:
            sys.exit(f"refused: {error}")

    def batches(self, files):
        """It inflates and parses the files itself."""
        for file in files:
            layout = self.tokenizer.encode_files(self.library.JsonlFileSource([file]), parallel=False).layout
            tokens, offsets = layout.content.data, layout.offsets.data
            frame = [*self.prefix, self.end]
            places = np.stack([offsets[:-1]] * len(self.prefix) + [offsets[1:]], axis=1).ravel()
            yield np.insert(tokens, places, np.resize(frame, len(places))), np.diff(offsets) + len(frame)


PEERS = {"Hugging Face": HuggingFace, "SentencePiece": SentencePiece, "tiktoken": Tiktoken, "gigatoken": Gigatoken}


def tokenize(job):
    peer = PEERS[job["peer"]](job)
    start = perf_counter()
    peer.load()
    loaded = perf_counter()
    lengths = []
    with open(job["output"], "wb") as output:
        for tokens, more_lengths in peer.batches(job["files"]):
            output.write(tokens.astype(job["dtype"], copy=False))
            lengths.append(more_lengths)
        output.flush()
        os.fsync(output.fileno())
    times = {"load": loaded - start, "work": perf_counter() - loaded, "encoding": peer.encoding_seconds}
    np.save(job["output"] + ".npy", np.concatenate(lengths))
    print(json.dumps(times | {"version": version(peer.package)}))


def train(job):
    """Hugging Face's trainer, on the same files."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    def texts():
        for file in job["files"]:
            with gzip.open(file) as lines:
                yield from (json.loads(line)["text"] for line in lines)

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=job["vocab_size"], special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts(), trainer)
    tokenizer.save(job["output"])


if __name__ == "__main__":
    {"tokenize": tokenize, "train": train}[sys.argv[1]](json.loads(sys.argv[2]))
