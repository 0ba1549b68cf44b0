"""What the CPU's and the GPU's benchmarks share."""

import subprocess
import sys
from pathlib import Path

from support.programs import BUILD, SHARED

PYTORCH_TRAINER = [sys.executable, Path(__file__).with_name("pytorch_trainer.py")]
CONSTANT_RATE = {"scheduler": "wsd", "warmup_steps": 0}  # by default it has no cool-down either


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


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
