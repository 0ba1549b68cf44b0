"""What the CPU's and the GPU's benchmarks share."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support.programs import BUILD, SHARED

PYTORCH_TRAINER = [sys.executable, Path(__file__).with_name("pytorch_trainer.py")]
CONSTANT_RATE = {"scheduler": "wsd", "warmup_steps": 0}  # by default it has no cool-down either


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def measure(arguments, threads=None):
    """Runs a process to its end. Returns its output and its peak resident bytes."""
    environment = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"] if threads else [], str(threads))
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, arguments))} gave {process.returncode}:\n{log.read()}")
    return output, usage.ru_maxrss * 1024


def head_width(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def block_parameters(config):
    """In the matrices of all blocks."""
    heads = config["num_attention_heads"] + config.get("num_key_value_heads", config["num_attention_heads"])
    widths = 2 * heads * head_width(config) + 3 * config["intermediate_size"]
    return config["num_hidden_layers"] * config["hidden_size"] * widths


def model_flops(config, lengths):
    """Of sequences with so many positions, forward and backward: the weights, and the causal half of attention."""
    weights = block_parameters(config) + config["vocab_size"] * config["hidden_size"]
    attention_width = config["num_hidden_layers"] * config["num_attention_heads"] * head_width(config)
    return sum(6 * weights * n + 6 * attention_width * n * (n + 1) for n in lengths)


def install_peers(name, packages, *pip_options):
    """Gets packages from PyPI, once, into a folder of the build, which it returns."""
    folder = BUILD / f"peer-{name}"
    stamp = folder / "made-from"
    if not stamp.exists() or stamp.read_text().split() != packages:
        print(f"installing {', '.join(packages)} in {folder}", file=sys.stderr)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", folder, *pip_options]
        subprocess.run([*pip, *packages], check=True)
        stamp.write_text(" ".join(packages))
    return folder


def add_data_arguments(parser, positional=True):
    def add(name, **details):
        parser.add_argument(name if positional else f"--{name}", nargs="?", type=Path, **details)

    add("c4", default=SHARED / "data/c4", help="a folder with a *train*.json.gz")
    add("tokenizer", default=SHARED / "tokenizers/t5", help="T5's tokenizer.json or its folder")


def find_c4_file(parser, options):
    """Ends the program if it or another input is missing."""
    c4_file = min(options.c4.glob("*train*.json.gz"), default=None)
    if c4_file is None:
        parser.error(f"{options.c4} has no *train*.json.gz")
    for path in (options.tokenizer, getattr(options, "model_config", options.tokenizer)):
        if not path.exists():
            parser.error(f"{path} does not exist")
    return c4_file
