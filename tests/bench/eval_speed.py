"""Compares lm-eval with transformers on the CPU, in fp32: scoring the same rows of C4, and greedy generation.

The two sides take turns to go first, each ratio is taken within a round, and the results must agree. Neither side's
loading counts: lm-eval's time is the one that it reports, which includes the first use of its buffers.
"""

import argparse
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

import pytest
from bench.common import PYTORCH_TRAINER, add_data_arguments, find_c4_file, measure, positive
from bench.report import Target, report, take_turns
from support.programs import ROOT, run
from support.published import SMOLLM2, hub_model
from support.rows import count_targets, make_rows, sequences_of
from support.samples import read_tokens, tokenize_leading_documents

SCORING_TARGET, GENERATION_TARGET = Target("at least", 1.5), Target("at least", 2)
LOSS_TOLERANCE = 1e-4
SURVEYED_DOCUMENTS, PROMPT_TOKENS = 1000, 16
RATIO = "speed, lm-eval / transformers"


class Peer(subprocess.Popen):
    """It keeps its model between rounds, and sleeps during ours."""

    def __init__(self, folder, threads):
        variables = {
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
            "TRANSFORMERS_VERBOSITY": "error",
        }
        variables["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        words = [sys.executable, "-m", "bench.pytorch_inference", folder]
        super().__init__(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | variables)
        self.versions = self.answer()

    def answer(self):
        return json.loads(self.stdout.readline() or sys.exit("transformers has failed"))

    def ask(self, task, *arguments):
        print(json.dumps([task, arguments]), file=self.stdin, flush=True)
        return self.answer()


def documents_in(path):
    tokens, documents = read_tokens(path), [[]]
    for token in tokens:
        documents[-1].append(token)
        if token == tokens[-1]:
            documents.append([])
    return documents[:-1]


def typical_tokens(options, tokenizer, folder):
    """A token file whose first rows have the padding that C4 has on average."""
    with gzip.open(options.c4_file) as file:
        count = len(list(islice(file, SURVEYED_DOCUMENTS)))
    for name in ("survey", "sample"):
        (folder / name).mkdir()
    survey, _ = tokenize_leading_documents(options.c4_file, count, tokenizer, folder / "survey")
    lengths = [min(len(document), options.max_length) for document in documents_in(survey)]
    usual = fmean(lengths)
    start = min(range(count // 2), key=lambda first: abs(fmean(lengths[first : first + options.rows]) - usual))
    return tokenize_leading_documents(options.c4_file, count // 2, tokenizer, folder / "sample", skip=start)[0]


class Model:
    """Each comparison gives one round's figures, by the names that the report gives them."""

    def __init__(self, options, folder, tokens, peer):
        self.options, self.tokens, self.peer = options, tokens, peer
        self.documents = documents_in(tokens)
        self.common = ["--checkpoint", folder, "--device=cpu", "--threads", options.threads, "--json"]

    def rows(self, layout):
        return make_rows(self.documents, layout, self.options.max_length)[: self.options.rows]

    def score(self, layout, length, targets):
        arguments = ["--data_path", self.tokens, "--layout", layout, "--max_length", length, "--max_tokens", targets]
        result = run("lm-eval", *self.common, *arguments)
        tokens, speed = re.search(r"scored (\d+) tokens, at (\S+) a second", result.stderr).groups()
        return json.loads(result.stdout) | {"seconds": int(tokens) / float(speed)}

    def compare_scoring(self, layout, round_index):
        rows, length = self.rows(layout), self.options.max_length
        targets = count_targets(rows)
        sides = {
            "ours": partial(self.score, layout, length, targets),
            "theirs": partial(self.peer.ask, "score", sequences_of(rows), layout, length),
        }
        ours, theirs = take_turns(sides, round_index).values()
        difference = abs(ours["loss"] - theirs["loss"])
        if ours["tokens"] != targets or not difference <= LOSS_TOLERANCE:
            sys.exit(f"the work differs. lm-eval: {ours}; transformers, on {targets} targets: {theirs}")
        return speeds(targets, ours["seconds"], theirs["seconds"]) | {"loss difference": difference}

    def generate(self, prompt, count):
        arguments = ["--prompt_ids", ",".join(map(str, prompt)), "--max_new_tokens", count, "--temperature=0"]
        return json.loads(run("lm-eval", "generate", *self.common, *arguments, "--ignore_eos").stdout)

    def compare_generation(self, round_index):
        job = self.documents[0][:PROMPT_TOKENS], self.options.new_tokens
        sides = {"ours": partial(self.generate, *job), "theirs": partial(self.peer.ask, "generate", *job)}
        ours, theirs = take_turns(sides, round_index).values()
        if ours["ids"] != theirs["ids"]:
            sys.exit(f"the work differs. lm-eval's tokens: {ours['ids']}; transformers': {theirs['ids']}")
        return speeds(len(ours["ids"]), ours["seconds"], theirs["seconds"])

    def comparisons(self):
        options = self.options
        for layout in ("pad", "stream") if "scoring" in options.tasks else ():
            padding = 1 - sum(min(len(ids), options.max_length) for (ids,) in self.rows(layout)) / (
                options.rows * options.max_length
            )
            yield f"scoring, {layout}, {padding:.0%} padding", SCORING_TARGET, partial(self.compare_scoring, layout)
        if "generation" in options.tasks:
            yield f"generation, {options.new_tokens} tokens", GENERATION_TARGET, self.compare_generation


def speeds(tokens, our_seconds, their_seconds):
    return {
        "lm-eval, tokens/s": tokens / our_seconds,
        "transformers, tokens/s": tokens / their_seconds,
        RATIO: their_seconds / our_seconds,
    }


def find_model(name, options, scratch):
    """Gives its folder and its tokenizer."""
    if name.endswith(".json"):
        measure([*PYTORCH_TRAINER, "initialise", name, scratch / "model"], options.threads)
        return scratch / "model", options.tokenizer
    try:
        folder = Path(name) if Path(name).is_dir() else hub_model(name)
    except pytest.skip.Exception as reason:
        sys.exit(f"{reason}; name a folder with --models")
    return folder, folder


def parse_options():
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh eval", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_data_arguments(parser)
    add = parser.add_argument
    models, tasks = [str(ROOT / "configs/llama_60m.json"), SMOLLM2], ["scoring", "generation"]
    add("--models", nargs="+", default=models, help="configs, for random weights; folders; or names on the hub")
    add("--tasks", nargs="+", choices=tasks, default=tasks, help="those to measure")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="for each side")
    add("--max_length", type=positive, default=256, help="tokens in a sequence")
    add("--rows", type=positive, default=8, help="sequences in a round, as one batch of transformers'")
    add("--new_tokens", type=positive, default=48, help=f"generated in a round, after a prompt of {PROMPT_TOKENS}")
    add("--rounds", type=positive, default=5, help="runs of each side in each comparison")
    options = parser.parse_args()
    options.c4_file = find_c4_file(parser, options)
    return options


def main():
    options = parse_options()
    for name in options.models:
        with tempfile.TemporaryDirectory(prefix="lmsuite-bench-") as scratch:
            folder, tokenizer = find_model(name, options, Path(scratch))
            tokens = typical_tokens(options, tokenizer, Path(scratch))
            with Peer(folder, options.threads) as peer:
                print(f"\n{Path(name).name}, fp32, {options.threads} threads; {peer.versions}")
                print(f"{options.rounds} rounds; {options.rows} sequences of {options.max_length}")
                for title, target, compare in Model(options, folder, tokens, peer).comparisons():
                    report(title, [compare(index) for index in range(options.rounds)], {RATIO: target})


if __name__ == "__main__":
    main()
