"""Runs the commands of the manual as they are written.

Every sh block of a page runs, unless the line above it is one of two comments. `<!-- not run: needs a GPU -->` marks a
block that no test machine can run. `<!-- run by tests/slurm/test_x.py -->` leaves a block to a test that has what it
needs, such as a cluster.
"""

import os
import re
import shlex
import shutil
import subprocess
from typing import NamedTuple

import pytest

from support.programs import BUILD, ENVIRONMENT, ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT_RUN = "--num_training_steps=2 --warmup_steps=1 --total_batch_size=4 --max_length=32 --threads=1"

# These scripts build or test the project, and have tests of their own. Here they only show their help.
BUILDING_SCRIPTS = ("setup.sh", "demo.sh", "test.sh", "lint.sh", "fuzz.sh", "bench.sh", "gpu-check.sh")
BLOCK = re.compile(r"^(?:<!-- (?:not run: (.*?)|run by (\S+)) -->\n)?```sh\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    not_run: str
    run_by: str
    commands: str


def blocks_of(page):
    return [Block(*groups) for groups in BLOCK.findall((ROOT / page).read_text())]


def commands_of(page, run_by=""):
    """The page's unmarked blocks as one script, or those that are left to the test file `run_by`."""
    commands = "".join(block.commands for block in blocks_of(page) if not block.not_run and block.run_by == run_by)
    assert commands, f"{page} has no commands for {run_by or 'its own test'}"
    return commands


def fenced(page, language):
    """The texts of the page's blocks in that language."""
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)


class Checkout:
    """A folder that stands in for a built checkout, with build/bin on PATH."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("docs", "slurm", "configs", "examples", "LICENSE"):
            (folder / name).symlink_to(ROOT / name)
        for script in ROOT.glob("scripts/*.sh"):
            arguments = "--help" if script.name in BUILDING_SCRIPTS else '"$@"'
            write_script(folder / "scripts" / script.name, f"exec {shlex.quote(str(script))} {arguments}")
        for data in ROOT.glob("scripts/*.json"):
            (folder / "scripts" / data.name).symlink_to(data)
        launcher = shutil.which(os.environ.get("LMSUITE_MPIEXEC", "mpiexec"))
        write_script(folder / "build/bin/mpiexec", f'exec {shlex.quote(launcher)} "$@"')

    def shell(self, commands, append=None, env=None):
        """Runs the commands in one shell that stops at the first failure, and returns the finished process.

        `append` maps a program to options that go at the end of each of its command lines, to cut the work short. By
        default lm-train gets SHORT_RUN. Each of lm-train's lines is then also checked as it is written.
        """
        append = {"lm-train": SHORT_RUN} if append is None else append
        record = self.folder / "build/lm-train.lines"
        record.write_text("")
        for program in (BUILD / "bin").glob("lm-*"):
            body = f'exec {shlex.quote(str(program))} "$@" {append.get(program.name, "")}'
            if program.name == "lm-train" and append.get("lm-train"):
                body = f'echo "${{*@Q}}" >>{shlex.quote(str(record))}\n{body}'
            write_script(self.folder / "build/bin" / program.name, body)

        environment = ENVIRONMENT | {"LMSUITE_SITE": "", "LMSUITE_BUILD": str(BUILD), "OMP_NUM_THREADS": "1"}
        environment |= {"PATH": f"{self.folder}/build/bin:{os.environ['PATH']}"} | (env or {})
        result = subprocess.run(
            ["bash", "-euxo", "pipefail", "-c", commands],
            cwd=self.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=900,
        )
        assert result.returncode == 0, result.stderr[-6000:]
        for line in set(record.read_text().splitlines()):
            run("lm-train", *shlex.split(line), "--print_options", cwd=self.folder)
        return result

    def follow(self, page, append=None, env=None):
        return self.shell(commands_of(page), append, env)

    def run_python(self, page):
        """Runs the page's Python blocks in this folder, and returns their variables."""
        variables = {}
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder)
            exec("".join(fenced(page, "python")), variables)
        return variables

    def make_first_run(self, append=None):
        """Makes data/first and runs/first by the README's commands."""
        blocks = [block.commands for block in blocks_of("README.md") if "/first" in block.commands]
        return self.shell("".join(blocks), append)
