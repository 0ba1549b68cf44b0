"""The first updates of a run on a GPU, which the GPU's benchmarks time."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

from bench.common import find_c4_file
from support.programs import command
from support.samples import tokenize_leading_documents

DOCUMENTS = 3000  # they wrap round
MAX_LENGTH, TOTAL_BATCH_SIZE = 256, 512


class RunFailed(Exception):
    """Its text is the run's log."""


@dataclass
class FirstUpdates:
    lines: list[dict]  # of metrics.jsonl
    card: str | None

    def tokens(self):
        seen = [line["tokens_seen"] for line in self.lines]
        return [after - before for before, after in zip([0, *seen], seen, strict=False)]

    def seconds(self):
        return [tokens / line["throughput_tokens"] for tokens, line in zip(self.tokens(), self.lines, strict=True)]

    def token_rate(self, warm_up):
        return sum(self.tokens()[warm_up:]) / sum(self.seconds()[warm_up:])


def first_updates(count, save_dir, arguments, prefix=(), linger=0):
    """lm-train is killed `linger` seconds after it has made them, before it spends time on a checkpoint."""
    shutil.rmtree(save_dir, ignore_errors=True)
    words = command("lm-train", *arguments, "--shuffle=false", "--save_every=0", "--save_dir", save_dir, prefix=prefix)
    metrics, lines = save_dir / "metrics.jsonl", []
    with tempfile.TemporaryFile("w+", errors="replace") as log, subprocess.Popen(words, stderr=log) as process:
        while len(lines) < count and process.poll() is None:
            time.sleep(0.1)
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        time.sleep(linger)
        process.kill()
        process.wait()
        log.seek(0)
        text = log.read()
    if len(lines) < count:
        raise RunFailed(f"{text}exit status {process.returncode}")
    card = re.search(r" on 1 x cuda \((.*)\)", text)
    if card and "emulator" in card[1]:
        sys.exit("lm-train ran on the emulator, which has no speed to measure")
    return FirstUpdates([json.loads(line) for line in lines[:count]], card and card[1])


def data_arguments(parser, options, folder):
    """lm-train's, for the leading documents of C4."""
    data, _ = tokenize_leading_documents(find_c4_file(parser, options), DOCUMENTS, options.tokenizer, folder)
    return [f"--data_path={data}", f"--device={options.device}", "--dtype=bfloat16"]
