"""lm-tokenize in the environments that a real SLURM gives it."""

from support.programs import command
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
