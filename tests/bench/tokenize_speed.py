"""Times lm-tokenize from .json.gz, Parquet and Arrow to .bin, beside other tokenizers, and prints Markdown tables.

Every pass is a new process that meets each document once. Exit status 1 means that a run failed, or that a peer's ids
are not lm-tokenize's.
"""

import argparse
import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import h5py
import numpy as np
from bench.common import install_peers
from support.programs import ENVIRONMENT, SHARED, command
from support.tables import write_arrow_stream, write_parquet

HERE = Path(__file__).parent
PARTS = ["speed", "threads", "tables", "words", "train"]
REFERENCE = "Hugging Face"
PEERS = {  # the packages to install, and the tokenizers to run: all for None
    "SentencePiece": (["sentencepiece>=0.2.3", "protobuf"], {"t5"}),
    "tiktoken": (["tiktoken"], {"gpt2"}),
    REFERENCE: ([], None),
    "gigatoken": (["gigatoken"], None),
}
TARGETS = {("t5", "SentencePiece"): 10, ("t5", REFERENCE): 25, ("gpt2", "tiktoken"): 4}
INFLATION_TARGET, THREADS_TARGET, MEMORY_TARGET_MB = 0.25, 1.8, 300
ALLOWED_DIFFERENT = 0.01  # the share of documents, for the peers that are not the reference
COPIES = 10
MEMORY_SPREAD = 1.1  # the peaks of equal work differ by up to this factor
TABLES = {  # the writer, the rows in a group, and the codec
    "Parquet, snappy": (write_parquet, 1000, "snappy"),
    "Parquet, zstd": (write_parquet, 1000, "zstd"),
    "Parquet, gzip": (write_parquet, 1000, "gzip"),
    "Parquet, snappy, one row group": (write_parquet, 1 << 26, "snappy"),
    "Arrow stream": (write_arrow_stream, 1000, None),
}
WORD_BYTES = [100_000, 1_000_000, 10_000_000]
TRAINED_VOCABULARY = 32_000


class RunFailed(Exception):
    pass


@dataclass
class Run:
    seconds: float
    peak_mb: float
    output: str

    def rate(self):
        """MB a second, from lm-tokenize's summary. Its clock starts once the tokenizer is loaded."""
        found = re.search(r"\(([1-9]\d*) MB/s\)", self.output)
        if not found:
            raise RunFailed(f"there is too little text to time: {self.output}")
        return int(found[1])


def median_rate(runs):
    return median(run.rate() for run in runs)


def measure(arguments, cores=1, **variables):
    launcher = [sys.executable, "-S", HERE / "measure.py", str(cores)]
    environment = ENVIRONMENT | {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"} | variables
    result = subprocess.run([*launcher, *arguments], capture_output=True, text=True, env=environment)
    if result.returncode != 0:
        raise RunFailed(result.stderr.strip())
    output, _, figures = result.stdout.strip().rpartition("\n")
    seconds, peak = map(float, figures.split())
    return Run(seconds, peak / 1e6, output)


def peer_command(task, **job):
    return [sys.executable, HERE / "peer_tokenizers.py", task, json.dumps(job, default=str)]


def print_table(heading, rows):
    print(f"\n| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |".replace("|  |", "| |").replace("|  |", "| |"), flush=True)


def judged(ratio, target):
    text = f"{ratio:.1f}" if ratio >= 3 else f"{ratio:.2f}"
    return text if target is None else f"**{text}** (target {target}{'' if ratio >= target else ', MISSED'})"


def capped(ratio, limit):
    return f"**{ratio:.2f}** (at most {limit}{'' if ratio <= limit else ', MISSED'})"


def split_documents(tokens, lengths):
    return np.split(tokens, np.cumsum(lengths)[:-1])


class Benchmark:
    def __init__(self, options, work):
        self.tokenizers, self.seconds, self.work, self.faults = options.tokenizers, options.seconds, work, []
        self.text, self.empty = work / "text.json.gz", self.write_document("empty", "")
        with gzip.open(self.text, "wb", compresslevel=6) as joined:  # gigatoken reads one member of a file
            for file in options.files:
                with gzip.open(file) as part:
                    shutil.copyfileobj(part, joined)
        with gzip.open(self.text) as lines:
            sizes = [len(json.loads(line)["text"].encode()) for line in lines]
        self.text_mb, self.documents = sum(sizes) / 1e6, len(sizes)

    def write_document(self, name, text):
        path = self.work / f"{name}.json.gz"
        path.write_bytes(gzip.compress(json.dumps({"text": text}).encode() + b"\n", 1))
        return path

    def repeat(self, one_pass):
        results, end = [], time.monotonic() + self.seconds
        while not results or time.monotonic() < end:
            results.append(one_pass())
        return results

    def tokenize(self, tokenizer, file, threads=1):
        shutil.rmtree(self.work / "tokens", ignore_errors=True)  # or a finished file would be skipped
        names_its_end = (tokenizer / "tokenizer_config.json").exists()
        options = ["--threads", threads, *([] if names_its_end else ["--eos_token", "<|endoftext|>"])]
        arguments = command("lm-tokenize", "--tokenizer", tokenizer, "--output", self.work / "tokens", *options, file)
        return measure(arguments, cores=threads)

    def our_documents(self, tokenizer, file):
        self.tokenize(tokenizer, file)
        (path,) = self.work.glob("tokens/*.bin")
        dtype = {20240520: "<u2", 20240801: "<u4"}[np.fromfile(path, "<i4", 1)[0]]
        with h5py.File(path.with_suffix(".h5")) as index:
            return split_documents(np.fromfile(path, dtype, offset=1024), np.diff(index["document_offsets"][:]))

    def take_turns(self, tokenizer, cases):
        """The runs of each (file, threads)."""
        return zip(*self.repeat(lambda: [self.tokenize(tokenizer, *case) for case in cases]), strict=True)

    def time_peer(self, name, folder, tokenizer, ours, frame):
        """Its median times, and the number of documents whose ids are not ours."""
        output = self.work / "peer.bin"
        job = {"peer": name, "tokenizer": tokenizer / "tokenizer.json", "files": [self.text], "output": output}
        arguments = peer_command("tokenize", **job, prefix=frame[:-1], end=frame[-1], dtype=ours[0].dtype.str)
        passes = self.repeat(lambda: json.loads(measure(arguments, PYTHONPATH=str(folder)).output))
        theirs = split_documents(np.fromfile(output, ours[0].dtype), np.load(f"{output}.npy"))
        different = sum(not np.array_equal(*both) for both in zip(ours, theirs, strict=True))
        if different > (0 if name == REFERENCE else ALLOWED_DIFFERENT * len(ours)):
            self.faults.append(f"{tokenizer.name}: {name} has other ids in {different} documents")
        return passes[0] | {key: median(p[key] for p in passes) for key in ("load", "work", "encoding")}, different

    def peer_rows(self, tokenizer, our_seconds, folders):
        ours, frame = self.our_documents(tokenizer, self.text), self.our_documents(tokenizer, self.empty)[0].tolist()
        for name, folder in folders.items():
            if tokenizer.name not in (PEERS[name][1] or {tokenizer.name}):
                continue
            try:
                times, different = self.time_peer(name, folder, tokenizer, ours, frame)
            except RunFailed as failure:
                if "refused: " not in str(failure):
                    raise
                yield ["", name, "", "refuses it", "", "", ""]
                continue
            rates = [f"{self.text_mb / times[key]:.1f}" if times[key] else "" for key in ("work", "encoding")]
            ratio = judged(times["work"] / our_seconds, TARGETS.get((tokenizer.name, name)))
            yield ["", f"{name} {times['version']}", f"{times['load']:.2f}", *rates, ratio, str(different)]

    def speed(self):
        def rows():
            passes = self.repeat(lambda: json.loads(measure(command("inflation_speed", self.text)).output))
            inflation = self.text_mb / median(one["seconds"] for one in passes)
            yield ["none", f"inflation alone, {passes[0]['library']}", "", f"{inflation:.0f}", "", "", ""]
            for tokenizer in self.tokenizers:
                (runs,) = self.take_turns(tokenizer, [(self.text, 1)])
                load, rate = median(run.seconds - self.text_mb / run.rate() for run in runs), median_rate(runs)
                share = f"{judged(rate / inflation, INFLATION_TARGET)} of inflation"
                yield [tokenizer.name, "**lm-tokenize**", f"{load:.2f}", f"**{rate:.0f}**", "", share, ""]
                yield from self.peer_rows(tokenizer, self.text_mb / rate, folders)

        folders = installed_peers()
        heading = ["Tokenizer", "Program", "Load, s", "MB/s", "Encoding alone, MB/s", "lm-tokenize's lead"]
        print_table([*heading, "Documents that differ"], rows())

    def threads(self):
        def cells(tokenizer, file):
            one, two = self.take_turns(tokenizer, [(file, 1), (file, 2)])
            peak = max(run.peak_mb for run in one + two)
            gain = judged(median_rate(two) / median_rate(one), THREADS_TARGET)
            return [f"{median_rate(two):.0f}", gain, f"{peak:.0f}{'' if peak < MEMORY_TARGET_MB else ', MISSED'}"]

        if len(os.sched_getaffinity(0)) < 2:
            raise RunFailed("the part 'threads' needs two cores")
        copies = self.work / "copies.json.gz"
        copies.write_bytes(self.text.read_bytes() * COPIES)
        rest = ["Over 1 thread", "Peak MB"]
        rows = ([each.name, *cells(each, self.text), *cells(each, copies)] for each in self.tokenizers)
        print_table(["Tokenizer", "2 threads, MB/s", *rest, f"{COPIES} copies, MB/s", *rest], rows)

    def tables(self):
        def row(name, write, rows, codec):
            for file, copies in (once, 1), (tenfold, COPIES):
                columns = {key: [record.get(key) for record in records] * copies for key in records[0]}
                write(file, columns, rows, compression=codec)
            if [ids.tolist() for ids in self.our_documents(tokenizer, once)] != expected:
                self.faults.append(f"{name} gives other ids than .json.gz")
            lines, small, large = self.take_turns(tokenizer, [(file, 1) for file in (self.text, once, tenfold)])
            seconds, peaks = (
                [median(getattr(run, key) for run in runs) for runs in (small, large)] for key in ("seconds", "peak_mb")
            )
            rates = [f"{median_rate(small):.0f}", judged(median_rate(small) / median_rate(lines), 1)]
            growth = [capped(seconds[1] / seconds[0], COPIES), capped(peaks[1] / peaks[0], MEMORY_SPREAD)]
            return [name, *rates, f"{peaks[0]:.0f}", *growth]

        tokenizer, once, tenfold = self.tokenizers[0], self.work / "once", self.work / "tenfold"
        with gzip.open(self.text) as file:
            records = list(map(json.loads, file))
        expected = [ids.tolist() for ids in self.our_documents(tokenizer, self.text)]
        heading = [f"Input, with {tokenizer.name}", "MB/s", "Over .json.gz", "Peak MB"]
        heading += [f"{COPIES} copies, {figure} over one's" for figure in ("time", "peak")]
        print_table(heading, (row(name, *layout) for name, layout in TABLES.items()))

    def words(self):
        def row(tokenizer):
            cases = list(self.take_turns(tokenizer, [(file, 1) for file in files]))
            seconds = [f"{median(run.seconds for run in runs):.2f}" for runs in cases]
            return [tokenizer.name, *seconds, f"{max(run.peak_mb for run in cases[-1]):.0f}"]

        letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, max(WORD_BYTES), np.uint8)
        files = [self.empty, *(self.write_document(f"word-{n}", letters[:n].tobytes().decode()) for n in WORD_BYTES)]
        sizes = [f"{size / 1e6:g} MB word, s" for size in WORD_BYTES]
        print_table(["Tokenizer", "No word, s", *sizes, "Peak MB"], map(row, self.tokenizers))

    def train(self):
        ours, theirs = self.work / "trained/tokenizer.json", self.work / "peer.json"
        arguments = ["train", "--vocab_size", TRAINED_VOCABULARY, "--output", ours.parent, self.text]
        runs = {
            "`lm-tokenize train`": measure(command("lm-tokenize", *arguments)),
            f"{REFERENCE}'s `BpeTrainer`": measure(
                peer_command("train", files=[self.text], vocab_size=TRAINED_VOCABULARY, output=theirs)
            ),
        }
        if json.loads(ours.read_bytes())["model"]["vocab"] != json.loads(theirs.read_bytes())["model"]["vocab"]:
            self.faults.append(f"{REFERENCE} learns another vocabulary")
        rows = ([name, f"{run.seconds:.2f}", f"{run.peak_mb:.0f}"] for name, run in runs.items())
        print_table([f"Learning {TRAINED_VOCABULARY:,} tokens", "Seconds", "Peak MB"], rows)


def installed_peers():
    """The folder to import each from."""
    folders = {}
    for name, (packages, _) in PEERS.items():
        try:
            folders[name] = install_peers(name.lower(), packages) if packages else ""
        except subprocess.CalledProcessError:
            print(f"{name} could not be installed, and is left out\n")
    return folders


def parse_options():
    parser = argparse.ArgumentParser(prog="scripts/bench.sh tokenize", description=__doc__)
    files, tokenizers = sorted(SHARED.glob("data/c4/*.json.gz")), sorted(SHARED.glob("tokenizers/*/"))
    tokenizers.sort(key=lambda folder: {"t5": 0, "gpt2": 1}.get(folder.name, 2))
    parser.add_argument("--files", nargs="+", type=Path, default=files, help="C4's .json.gz files")
    about = "folders with a tokenizer.json; one named t5 meets SentencePiece too, and one named gpt2 tiktoken"
    parser.add_argument("--tokenizers", nargs="+", type=Path, default=tokenizers, help=about)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--seconds", type=float, default=3, help="each figure is the median of the passes that start within these"
    )
    options = parser.parse_args()
    if not options.files or not options.tokenizers:
        parser.error(f"{SHARED} has no C4 or no tokenizers; give --files and --tokenizers")
    for path in [*options.files, *(folder / "tokenizer.json" for folder in options.tokenizers)]:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    return options


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory() as work:
        benchmark = Benchmark(options, Path(work))
        print(f"{benchmark.documents:,} documents, {benchmark.text_mb:.1f} MB of text")
        try:
            for part in options.parts:
                getattr(benchmark, part)()
        except RunFailed as failure:
            benchmark.faults.append(str(failure))
    sys.exit("\n".join(benchmark.faults) or None)


if __name__ == "__main__":
    main()
