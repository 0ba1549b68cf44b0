"""A walk over every program and subcommand, so that a new one is checked as soon as it is in its table."""

import re

import pytest
from support.help_text import PROGRAMS, every_command, example_calls, help_of, options_of, subcommands_of
from support.programs import ROOT, refused, run

COMMANDS = every_command()
VERSION = re.search(r"project\(lmsuite VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]


def test_the_walk_reaches_them():
    assert {"lm-tokenize train", "lm-shard info", "lm-train", "lm-eval", "lm-convert"} <= set(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_version(command):
    assert help_of(command).startswith(f"Usage: {command} ")
    assert run(*command.split(), "--version").stdout == f"{command} (lmsuite) {VERSION}\n"
    table = [line.split("\t")[0] for line in run(*command.split(), "--help=table").stdout.splitlines()]
    assert sorted(table) == sorted(subcommands_of(command) + options_of(command))
    assert len(set(table)) == len(table)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_parse(command, tmp_path):
    """Words are read from left to right, so a refusal of the last shows that the others were taken."""
    calls = list(example_calls(command))
    assert any(call[: len(command.split())] == command.split() for call in calls)
    for call in calls:
        refused(*call, "--the_last_word", saying=["unknown option --the_last_word"], cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_forms_for_tools_need_no_mpi(program):
    """Where MPI starts, it finds that it has fewer ranks than this variable says, and the program refuses."""
    assert run(program, "--help=man", env={"OMPI_COMM_WORLD_SIZE": "2"}).stdout.startswith(".TH LM")
