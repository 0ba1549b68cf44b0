"""The first steps of a run on a GPU, which the GPU's benchmarks time, and the targets that they are held to."""

import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

from bench.common import add_data_arguments, find_c4_file
from support.programs import command
from support.samples import tokenize_leading_documents

DOCUMENTS = 3000  # they wrap round
MAX_LENGTH, TOTAL_BATCH_SIZE = 256, 512

# The targets hold on one H100, in bf16. The token rates count real tokens, in steps of the size above.
# A kernel's floor is the larger of its FLOPs at 989 TFLOP/s and its least bytes at 3.35 TB/s. Counted from the code,
# the floors add up to 443, 2,962 and 9,615 ns a token, so the targets need 62%, 68% and 72% of the speed they allow.
H100_TOKEN_RATES = {"llama_60m": 1_400_000, "llama_350m": 230_000, "llama_1b": 75_000}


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

    def timed_steps(self, warm_up):
        """Returns the indices of the steps between refreshes. The device may finish a refresh in the next step."""
        refreshes = {index for index, line in enumerate(self.lines) if "refresh_seconds" in line}
        return [index for index in range(warm_up, len(self.lines)) if not refreshes & {index - 1, index}]

    def token_rate(self, warm_up):
        tokens, seconds, steps = self.tokens(), self.seconds(), self.timed_steps(warm_up)
        return sum(tokens[index] for index in steps) / sum(seconds[index] for index in steps) if steps else math.nan

    def mfu(self, warm_up):
        """Returns None where lm-train does not know the card's peak rate."""
        seconds, steps = self.seconds(), self.timed_steps(warm_up)
        if not steps or "mfu" not in self.lines[0]:
            return None
        return sum(self.lines[index]["mfu"] * seconds[index] for index in steps) / sum(seconds[i] for i in steps)


def is_h100(card):
    return bool(re.search(r"\bH100\b", card or ""))


def target_rate_for(card, model, max_length, total_batch_size):
    standard = (max_length, total_batch_size) == (MAX_LENGTH, TOTAL_BATCH_SIZE)
    return H100_TOKEN_RATES.get(model) if standard and is_h100(card) else None


def card_in(log):
    """Returns the card that lm-train's log names, or None for the CPU."""
    card = re.search(r" on 1 x cuda \((.*)\)", log)
    if card and "emulator" in card[1]:
        sys.exit("lm-train ran on the emulator, which says nothing about a GPU")
    return card and card[1]


def check_finite(lines):
    if not all(line["loss"] is not None and math.isfinite(line["loss"]) for line in lines):
        raise RunFailed(f"the loss is not finite: {[line['loss'] for line in lines]}")


def first_updates(count, save_dir, arguments, prefix=(), before_kill=None):
    """lm-train is killed once it has made `count` steps and `before_kill` has returned, so it writes no checkpoint."""
    shutil.rmtree(save_dir, ignore_errors=True)
    words = command("lm-train", *arguments, "--shuffle=false", "--save_every=0", "--save_dir", save_dir, prefix=prefix)
    metrics, lines, ended = save_dir / "metrics.jsonl", [], False
    with tempfile.TemporaryFile("w+", errors="replace") as log, subprocess.Popen(words, stderr=log) as process:
        try:
            while len(lines) < count and not ended:
                time.sleep(0.1)
                ended = process.poll() is not None
                lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            if before_kill and not ended:
                before_kill()
        except KeyboardInterrupt:
            # The time limit of scripts/gpu-check.sh ends here, and the log shows how far a hung run got.
            log.seek(0)
            sys.exit(f"{log.read()}interrupted after {len(lines)} of {count} steps")
        finally:
            process.kill()
        process.wait()
        log.seek(0)
        text = log.read()
    if len(lines) < count:
        raise RunFailed(f"{text}exit status {process.returncode}")
    run = FirstUpdates([json.loads(line) for line in lines[:count]], card_in(text))
    check_finite(run.lines)
    return run


def output_of_lm_train(*arguments, status=0):
    result = subprocess.run(command("lm-train", *arguments), capture_output=True, text=True, errors="replace")
    if result.returncode != status:
        raise RunFailed(f"{result.stderr}exit status {result.returncode}, where {status} was expected")
    return result


def add_run_arguments(parser):
    """These are the options of a benchmark that runs one recipe, and passes what it does not know to lm-train."""
    add_data_arguments(parser, positional=False)
    parser.add_argument("--recipe", default="full_rank_60m", help="the model and the method (default: %(default)s)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses it, on a tiny model")


def data_arguments(parser, options, folder):
    """lm-train's, for the leading documents of C4."""
    data, _ = tokenize_leading_documents(find_c4_file(parser, options), DOCUMENTS, options.tokenizer, folder)
    return [f"--data_path={data}", f"--device={options.device}", "--dtype=bfloat16"]
