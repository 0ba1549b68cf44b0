"""Runs the built programs as a user would."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
BUILD = Path(os.environ.get("LMSUITE_BUILD", ROOT / "build"))
FULL = os.environ.get("LMSUITE_FULL") == "1"  # scripts/test.sh --full: whole matrices instead of samples


# hwloc's plug-ins leak. A test that wants a GPU asks for it.
ENVIRONMENT = {**os.environ, "HWLOC_PLUGINS_PATH": "/nonexistent", "CUDA_VISIBLE_DEVICES": ""}
ENVIRONMENT["XDG_CACHE_HOME"] = str(BUILD / "tests" / "cache")  # Checks of older data are recorded there.


def is_sanitized():
    return "LMSUITE_SANITIZE:BOOL=ON" in (BUILD / "CMakeCache.txt").read_text()


def full_only(test):
    """Hides a test from a sampled run. A skip would show its whole file as skipped."""
    return test if FULL else None


def command(program, *arguments, ranks=1, prefix=()):
    """Each rank starts as `prefix`, followed by the program."""
    folder = BUILD / ("bin" if program.startswith("lm-") else "tests")
    launcher = [os.environ.get("LMSUITE_MPIEXEC", "mpiexec"), "-n", str(ranks)] if ranks > 1 else []
    return [*launcher, *map(str, prefix), str(folder / program), *map(str, arguments)]


def preloading(library):
    """A prefix under which a program has this library too."""
    variables = 'LD_PRELOAD="${LD_PRELOAD:+$LD_PRELOAD:}$0" ASAN_OPTIONS="$ASAN_OPTIONS:verify_asan_link_order=0"'
    return ["sh", "-c", f'{variables} exec "$@"', library]


def run(program, *arguments, ranks=1, status=0, env=None, prefix=(), **options):
    """Runs lm-NAME or a tool of tests/tools, and checks its exit status."""
    result = subprocess.run(
        command(program, *arguments, ranks=ranks, prefix=prefix),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=900,
        env=ENVIRONMENT | (env or {}),
        **options,
    )
    assert result.returncode == status, f"{result.args} gave {result.returncode}:\n{result.stderr}"
    return result


def refused(program, *arguments, saying, **options):
    """Bad input: exit 2, no result, and one line that holds every fragment in `saying`."""
    result = run(program, *arguments, status=2, **options)
    lines = result.stderr.splitlines()
    assert result.stdout == "" and len(lines) == 1, result.stderr
    for fragment in saying:
        assert str(fragment) in lines[0], lines[0]
    return lines[0]
