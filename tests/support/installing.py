"""The ways to get an installed copy, and running it where the checkout and the build cannot be seen."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from support.manual import blocks_of
from support.programs import BUILD, ENVIRONMENT, ROOT

CMAKE = Path(shutil.which(os.environ.get("LMSUITE_CMAKE", "cmake")))
HIDE = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && [ ! -e "$2/configs" ] && shift 2 && exec "$@"'


def call(*words, status=0, env=None, **options):
    result = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=1200, env=ENVIRONMENT | (env or {}), **options
    )
    assert result.returncode == status, f"{result.args} gave {result.returncode}:\n{result.stdout}{result.stderr}"
    return result


def lacks(what):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


@cache
def away_from_the_checkout():
    """A prefix that runs a command in a mount namespace of its own, where both folders are empty."""
    for flags in (["--mount"], ["--user", "--map-root-user", "--mount"]):
        prefix = ["unshare", *flags, "sh", "-c", HIDE, "sh", BUILD.resolve(), ROOT]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return lacks("a mount namespace")


def install(prefix, build=BUILD):
    return call(CMAKE, "--install", build, "--prefix", prefix, umask=0o022)


def pack(generator, folder, pattern):
    """The packager's strict umask must not reach the package."""
    call(CMAKE.with_name("cpack"), "-G", generator, "-B", folder, cwd=BUILD, umask=0o077)
    (package,) = folder.glob(pattern)
    return package


def follow_the_page(marks, checkout, home, umask=0o022):
    """Runs the blocks of docs/install.md that contain one of the marks. A checkout without a build gets this one."""
    blocks = [block.commands for block in blocks_of("docs/install.md") if block.run_by]
    chosen = [commands for commands in blocks if any(mark in commands for mark in marks)]
    assert len(chosen) == len(marks)
    if not (checkout / "build").exists():
        (checkout / "build").symlink_to(BUILD)
    env = {"HOME": str(home), "PATH": f"{CMAKE.parent}:{os.environ['PATH']}", "TAR_OPTIONS": "--preserve-permissions"}
    return call("bash", "-eo", "pipefail", "-c", "".join(chosen), env=env, cwd=checkout, umask=umask)


def install_from_a_clone(prefix, clone):
    """The last commit, built by the commands of docs/install.md with this build's MPI, and then deleted."""
    cache = (BUILD / "CMakeCache.txt").read_text().splitlines()
    mpi = [f"-D{line}" for line in cache if line.startswith(("MPI_C_COMPILER:", "MPIEXEC_EXECUTABLE:"))]
    has_arrow = (BUILD / "lib/lmsuite-arrow.so").exists()
    options = [*mpi, f"-DLMSUITE_PYTHON={sys.executable}" if has_arrow else "-DLMSUITE_ARROW=OFF"]
    call("git", "clone", "--quiet", ROOT, clone)
    call(CMAKE, "-S", clone, "-B", clone / "build", "-DLMSUITE_TESTS=OFF", "-DLMSUITE_CUDA=OFF", *options)
    follow_the_page(["cmake --build"], clone, Path.home())
    install(prefix, clone / "build")
    shutil.rmtree(clone)
