"""lm-tokenize in the environments that a real SLURM gives it."""

import os

import pytest
from support.hub_cache import only, put_in_cache
from support.manual import commands_of
from support.programs import BUILD, command
from support.small_tokenizers import save_tokenizer
from support.tokenizing import json_lines, write_files

SCRIPT = """#!/bin/sh -e
"$@" --output=alone in
srun "$@" --output=ranks in
srun sh -c 'echo text | "$@" --output=pipes --stdin_name=$SLURM_PROCID -' sh "$@"
"""


def test_no_file_is_lost_in_an_array_task_of_two_ranks(cluster, tmp_path):
    write_files(tmp_path, {"in/a.json": json_lines("a"), "in/b.json": json_lines("b"), "job.sh": SCRIPT.encode()})
    options = ["--wait", "--array=1", "--ntasks=2", "--output=log"]
    cluster.run("sbatch", *options, "job.sh", *command("lm-tokenize", "--tokenizer=bytes"), cwd=tmp_path)
    made = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*.bin"))
    assert made == ["alone/a.bin", "alone/b.bin", "pipes/0.bin", "pipes/1.bin", "ranks/a.bin", "ranks/b.bin"]
    assert (tmp_path / "log").read_text().count("with 1 of the 2 inputs") == 2


@pytest.mark.parametrize("line", commands_of("docs/data.md", "tests/slurm/test_division.py").splitlines())
def test_the_commands_of_the_manual_give_each_process_its_share(line, cluster, tmp_path):
    write_files(tmp_path, {f"corpus/{name}.json": json_lines(name) for name in "abcd"})
    put_in_cache(tmp_path / "cache", "openai-community/gpt2", save_tokenizer(tmp_path / "gpt2", "gpt2"))
    environment = only(HF_HUB_CACHE=tmp_path / "cache") | {"PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}"}
    result = cluster.run("sh", "-c", line, env=environment, cwd=tmp_path)
    cluster.wait_for_all_jobs()
    log = result.stdout + "".join(path.read_text() for path in tmp_path.glob("slurm-*.out"))
    assert sorted(path.stem for path in tmp_path.glob("tokens/web/*.bin")) == list("abcd")
    assert log.count(": 1 file, ") == 4
