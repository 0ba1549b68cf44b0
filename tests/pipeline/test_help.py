"""A walk over every program and subcommand, so that a new one is checked as soon as it is in its table."""

import re

import pytest
from support.help_text import PROGRAMS, every_command, example_calls, help_of, options_of, subcommands_of
from support.programs import ROOT, refused, run
from support.small_run import metrics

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


def test_lm_train_opens_with_an_example_and_the_20_main_options():
    sections = re.findall(r"^(\S.*):\n((?:  .*\n)+)", help_of("lm-train"), re.MULTILINE)
    (first, example), (second, options) = sections[:2]
    assert (first, second) == ("Example", "The options that most runs need")
    main = re.findall(r"^  (--\S+)", options, re.MULTILINE)
    assert len(main) == 20 and {word for word in example.split() if word.startswith("--")} < set(main)
    assert {"--optimizer", "--lr", "--batch_size", "--max_length", "--dtype"} < set(main)
    assert len({title for title, _ in sections}) == len(sections)


def test_that_example_trains_and_evaluates(small, tmp_path):
    """The words that are added shrink the model and cut the run short."""
    for name, tokens in (("train", small.tokens), ("val", small.validation)):
        run("lm-shard", "--output", tmp_path / f"data/{name}.h5", tokens)
    smaller = ["--embeddings_dims=16", "--no_of_decoder_layers=1", "--vocab_size=257", "--threads=1"]
    shorter = ["--num_training_steps=2", "--warmup_steps=1", "--total_batch_size=4"]
    run(*next(example_calls("lm-train")), *smaller, *shorter, cwd=tmp_path)
    lines = metrics(tmp_path / "runs/60m")
    assert [line["update_step"] for line in lines] == [1, 2, 2] and "eval_loss" in lines[-1]
