"""Traces a program's calls on files, and makes chosen ones go wrong, through tests/preload/file_faults.c.

Calls: `create`, any other `open`, `stat` (or access), a folder's `list`, `read` (by pread), `write`, `sync`, `close`
(of a file open for writing), `truncate`, `mkdir`, `rename`, `remove`, `lock`, and a network's `connect`. Only those on
a path that holds `place` count. Occurrence 0 is the program's loading.

Actions: `kill` or `stop` itself before the call; `kill_later`, after `amount` microseconds; `fail` with the errno
`amount`, or `fail_from` that call on; `hold` the calling thread until the file `gate` exists. Under `kill` and `fail`,
half of a write gets out.
"""

import re
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

from support.programs import BUILD, ENVIRONMENT, command, preloading

NEEDING_SPACE = "create write sync close mkdir rename"
CHANGES = f"{NEEDING_SPACE} truncate remove"


def with_file_fault(**settings):
    """What goes before a program. The settings are calls, place, occurrence, action, amount, gate, rank and trace."""
    variables = [f"FILE_FAULT_{name.upper()}={value}" for name, value in settings.items()]
    return ["env", *variables, *preloading(BUILD / "tests" / "libfile_faults.so")]


class Stage(NamedTuple):
    occurrence: int
    call: str
    path: str  # within the save_dir, less process ids and tokens


def stages_in(trace, save_dir):
    """Every traced call, but of a row of writes to one file only the first and the last."""
    calls = []
    for line in trace.read_text().splitlines():
        call, path = line.split(" ", 1)
        path = re.sub(r"/\.claim/\d+/\.\./\.\.", "", path).removeprefix(str(save_dir)).lstrip("/")
        calls.append((call, re.sub(r"(?<=partial)-\d+|-?\d{12,}", "", path)))
    neighbours = zip([None, *calls], calls, [*calls[1:], None], strict=False)
    return [Stage(at, *this) for at, (before, this, after) in enumerate(neighbours, 1) if not before == this == after]


@contextmanager
def running(program, *arguments, ranks=1, prefix=(), env=None):
    """A program that the test watches. It is killed if the test leaves it behind."""
    words = command(program, *arguments, ranks=ranks, prefix=prefix)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=ENVIRONMENT | (env or {}), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def outcome(process):
    """The exit status and the log."""
    _, log = process.communicate(timeout=900)
    return process.returncode, log
