"""The page's commands name benchmarks and options that exist.

At their real sizes they take most of an hour. reference/test_benchmarks.py runs the benchmarks on tiny models.
"""

import re
import shlex
import subprocess
import sys

import pytest
from support.manual import commands_of
from support.programs import BUILD, ENVIRONMENT, ROOT

LINES = commands_of("docs/performance.md").replace("\\\n", "").splitlines()


@pytest.mark.parametrize("line", LINES)
def test_the_benchmark_takes_the_command(line):
    words = shlex.split(line)
    environment = ENVIRONMENT | {"LMSUITE_BUILD": str(BUILD), "LMSUITE_PYTHON": sys.executable}
    usage = subprocess.check_output([*words, "--help"], cwd=ROOT, env=environment, text=True)
    assert usage.startswith(f"usage: {' '.join(words[: 1 if words[1].startswith('--') else 2])} ")
    assert {word for word in words if word.startswith("--")} <= set(re.findall(r"--\w+", usage))
    assert all((ROOT / word).exists() for word in words if word.endswith(".json"))
