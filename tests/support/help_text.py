"""Every program and subcommand, and the parts of its --help."""

import re
import shlex
from functools import cache

from support.programs import BUILD, run

PROGRAMS = sorted(path.name for path in (BUILD / "bin").glob("lm-*"))


@cache
def help_of(command):
    return run(*command.split(), "--help").stdout


def subcommands_of(command):
    listing = re.search(r"^Commands, .*\n((?:  .*\n)+)", help_of(command), re.MULTILINE)
    return [line.split()[0] for line in listing[1].splitlines()] if listing else []


def every_command():
    """Such as "lm-shard" and "lm-shard info"."""
    return [f"{program} {word}".strip() for program in PROGRAMS for word in ["", *subcommands_of(program)]]


def options_of(command):
    """Less the other spellings."""
    text = re.sub(r"\nOther spellings:\n(  .*\n)+", "", help_of(command))
    return re.findall(r"^  (--\S+)", text, re.MULTILINE)


def example_lines(command):
    return "".join(re.findall(r"^Examples?:\n((?:  .*\n)+)", help_of(command), re.MULTILINE)).splitlines()


def example_calls(command):
    """The words of each call of one of the programs, without its launcher and redirections."""
    for line in "\n".join(example_lines(command)).replace("\\\n", "").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        call = None
        for word in [*lexer, ";"]:
            if set(word) <= set("|<>&;") and word:
                if call:
                    yield call
                call = None
            elif call or word in PROGRAMS:
                call = [*(call or []), word]
