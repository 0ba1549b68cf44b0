"""scripts/check-includes.sh passes the tree, and names an include that points the wrong way."""

import shutil
import subprocess

import pytest
from support.programs import ROOT


def check(tree):
    result = subprocess.run([ROOT / "scripts/check-includes.sh", tree], capture_output=True, text=True, timeout=120)
    return result.returncode, result.stderr.splitlines()


def test_the_tree_passes():
    assert check(ROOT) == (0, [])


@pytest.mark.parametrize(
    ("file", "include", "saying"),
    [
        ("kernels/cuda/new.cu", '"common/base/log.h"', "kernels/ may not use common/"),
        ("common/model/new.c", '"train/run.h"', "common/ may not use train/"),
        ("convert/new.h", "<train/run.h>", "convert/ may not use train/"),
        ("convert/new.c", '"../train/run.h"', "is no path from the top"),
        ("common/data/new.c", '"common/text/tokenizer.h"', "common/text is not below common/data"),
        ("train/optimizers/new.c", '"kernels/cpu/cpu.h"', "belongs to one back end"),
        ("train/step/new.c", '"train/run/trainer.h"', "is in a cycle of folders"),
    ],
)
def test_a_wrong_include_is_named(file, include, saying, tmp_path):
    for top in ("kernels", "common", "tokenize", "shard", "train", "evaluate", "convert", "sweep", "upload"):
        shutil.copytree(ROOT / top, tmp_path / top)
    (tmp_path / file).write_text(f"\n#include {include}\n")
    status, lines = check(tmp_path)
    assert status == 1 and len(lines) == 1 and saying in lines[0], lines
    assert "cycle" in saying or lines[0].startswith(f"{file}:2: {include[1:-1]}: ")
