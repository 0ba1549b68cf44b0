"""lm-tokenize on threads, ranks and array tasks, and run again."""

import gzip
import json
import os
import re
import subprocess
import time

import pytest
from support.programs import ENVIRONMENT, command, run
from support.tokenizing import (
    byte_ids,
    json_lines,
    many_texts,
    outputs_in,
    peak_mebibytes,
    read_documents,
    tokenize_bytes,
    write_files,
    zstd_frame,
)

TEXTS = {
    "a": many_texts(1, 4000),
    "b": [*many_texts(2, 2000), "long " * 600_000, "last"],
    "c": many_texts(3, 2000),
    "d": ["d" + text for text in many_texts(4, 2000)],
    "e": ["e"],
}
INPUTS = {
    "a.json.gz": gzip.compress(json_lines(TEXTS["a"]), 1),
    "b.jsonl": json_lines(TEXTS["b"]),
    "c.json.zst": zstd_frame(json.dumps([{"text": text} for text in TEXTS["c"]], indent=1).encode()),
    "d.txt": "\r\n".join(TEXTS["d"]).encode(),
    "e.json": json_lines(TEXTS["e"]),
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The outputs of one thread."""
    folder = tmp_path_factory.mktemp("alone")
    write_files(folder / "in", INPUTS)
    assert "5 files, 10003 documents" in tokenize_bytes(folder, "--threads=1", "in").stdout
    for name, texts in TEXTS.items():
        assert read_documents(folder / "out" / f"{name}.bin") == byte_ids(texts)
    return outputs_in(folder / "out")


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path / "in", INPUTS)
    return tmp_path


def files_made(result):
    return sum(map(int, re.findall(r": (\d+) files?,", result.stdout))) - sum(
        map(int, re.findall(r"(\d+) already finished", result.stdout))
    )


@pytest.mark.parametrize("threads", [2, 7, 40])
def test_threads(folder, alone, threads):
    tokenize_bytes(folder, "--threads", threads, "in")
    assert outputs_in(folder / "out") == alone


def test_ranks(folder, alone):
    result = tokenize_bytes(folder, "in", ranks=3)
    assert outputs_in(folder / "out") == alone
    assert files_made(result) == 5 and sorted(re.findall(r"task (\d) of 3", result.stdout)) == ["0", "1", "2"]


def array_task(task, first, last, step=1):
    values = {"ID": task, "MIN": first, "MAX": last, "STEP": step, "COUNT": len(range(first, last + 1, step))}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


def step_task(rank, count):
    return {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": str(count)}


DIVISIONS = {
    "array": [(["--divide"], array_task(task, 1, 3)) for task in (3, 1, 2)],
    "array with a step, and more tasks than files": [
        (["--divide"], array_task(task, 0, 12, 2)) for task in range(0, 13, 2)
    ],
    "srun in an array": [
        (["--divide"], array_task(task, 0, 1) | step_task(rank, 2)) for task in (0, 1) for rank in (0, 1)
    ],
    "options": [(["--task", task, "--tasks", 2], array_task(0, 0, 9)) for task in (0, 1)],
    "array task with its own files": [([], array_task(1, 0, 3))],
    "array of one, submitted in an interactive step": [
        (["--divide"], array_task(0, 0, 0) | step_task(0, 4) | {"SLURM_PTY_PORT": "1"})
    ],
    "one task": [(["--tasks", 1], array_task(4, 0, 9) | step_task(1, 2))],
    "batch script": [([], {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"})],
    "interactive step": [([], step_task(0, 4) | {"SLURM_PTY_PORT": "1", "PMI_RANK": "0", "PMI_SIZE": "4"})],
}


@pytest.mark.parametrize("division", DIVISIONS)
def test_tasks_make_each_file_once(folder, alone, division):
    results = [tokenize_bytes(folder, "--force", *options, "in", env=env) for options, env in DIVISIONS[division]]
    made = list(map(files_made, results))
    assert sum(made) == 5 and max(made) - min(made) <= 1
    assert outputs_in(folder / "out") == alone


def test_array_tasks_that_cannot_or_need_not_divide(folder):
    scattered = array_task(2, 1, 7) | {"SLURM_ARRAY_TASK_COUNT": "3"}
    assert "--array=0-7" in tokenize_bytes(folder, "--divide", "in", env=scattered, status=2).stderr
    result = tokenize_bytes(folder, "in", env=scattered)
    assert files_made(result) == 5 and "give --divide" in result.stderr


@pytest.mark.parametrize(
    ("script", "made"),
    [
        ('"$0" "$@" --output=out in/*; exit', 5),
        ('cat in/e.json | "$0" "$@" --output=out -', 1),
        ('"$0" "$@" --output=out --divide in; exit', 2),
        ('exec "$0" "$@" --output=out in', 2),
        ('exec timeout 99 "$0" "$@" --output=out in', 2),
    ],
)
def test_a_rank_that_is_a_script_keeps_its_inputs(folder, script, made):
    result = run(
        "lm-tokenize", "--tokenizer=bytes", prefix=["sh", "-c", script], cwd=folder, env=step_task(1, 2), input=""
    )
    assert files_made(result) == made


def test_the_log_says_what_became_of_a_pipe(folder):
    first, second = (tokenize_bytes(folder, "-", input=text).stderr for text in ("one", '{"text": "two"}'))
    assert "plain text" in first and "--stdin_name" not in first
    assert "plain text" not in second and "--stdin_name" in second


def flip(path, offset):
    """Keeps the size and the time."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def remade(folder, *arguments, **options):
    def inodes():
        return {path.stem: path.stat().st_ino for path in folder.glob("out/*.bin")}

    before = inodes()
    result = tokenize_bytes(folder, *arguments, "in", **options)
    names = sorted(name for name, inode in inodes().items() if inode != before.get(name))
    assert files_made(result) == len(names)
    return "".join(names)


def test_a_rerun_mends_the_outputs(folder, alone):
    out = folder / "out"
    assert remade(folder) == "abcde"
    times = [path.stat().st_mtime_ns for path in sorted(out.iterdir())]
    summary = tokenize_bytes(folder, "--threads=3", "in").stdout
    assert "5 files, 10003 documents" in summary and "5 already finished" in summary
    assert [path.stat().st_mtime_ns for path in sorted(out.iterdir())] == times

    os.truncate(out / "a.bin", 5000)
    flip(out / "b.bin", 2_000_000)
    (out / "c.h5").unlink()
    (out / "d.bin").unlink()
    assert remade(folder) == "abcd"
    flip(out / "a.h5", -2000)
    os.truncate(out / "e.h5", 1000)
    assert remade(folder) == "ae"
    assert outputs_in(out) == alone
    assert remade(folder, "--force") == "abcde"


def test_a_rerun_follows_the_content_of_the_inputs(folder):
    remade(folder)
    for path in folder.glob("out/*"):
        os.utime(path, (1, 1))
    assert remade(folder) == ""
    assert (folder / "out/a.bin").stat().st_mtime >= (folder / "in/a.json.gz").stat().st_mtime
    flip(folder / "in/b.jsonl", INPUTS["b.jsonl"].index(b"long") + 1_000_000)
    write_files(folder / "in", {"e.json": json_lines(["f"]), "f.json": json_lines(["f"])})
    assert remade(folder) == "bef"
    assert read_documents(folder / "out/e.bin") == byte_ids("f")


def test_a_rerun_follows_the_settings(tmp_path):
    spec = {"model": {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0], ["a", -1]]}}
    write_files(tmp_path, {"in/j.json": b'{"text": "a", "body": "b"}', "in/t.txt": b"a\nb"})
    write_files(tmp_path, {"tokenizer.json": json.dumps(spec).encode()})
    assert remade(tmp_path) == "jt"
    for options, changed in [
        (["--skip_bad"], ""),
        (["--strict"], ""),
        (["--text_field=body"], "j"),
        (["--split=file"], "t"),
        (["--separator=a"], "t"),
        (["--format=text"], "j"),
        (["--dtype=uint32"], "jt"),
        (["--specials_as_text"], "jt"),
        (["--eos_token=a"], "jt"),
        (["--tokenizer=tokenizer.json", "--eos_token=<unk>"], "jt"),
    ]:
        assert (remade(tmp_path, *options), remade(tmp_path)) == (changed, changed), options


def test_a_rerun_neither_hides_nor_forgets_flaws(tmp_path):
    cut = gzip.compress(json_lines("ab"))[:-3]
    write_files(tmp_path, {"a.json": b'{"text": "\xff"}', "b.json": b'{"text": "b"}\n{', "c.json": cut})
    for finished in False, True:
        result = tokenize_bytes(tmp_path, "--skip_bad", "a.json", "b.json", "c.json")
        assert ("3 already finished" in result.stdout) == finished
        assert all(count in result.stderr for count in ("U+FFFD: 1", "records skipped: 1", "cut short: 1"))
    assert "invalid UTF-8" in tokenize_bytes(tmp_path, "--strict", "a.json", status=2).stderr
    assert "line 2" in tokenize_bytes(tmp_path, "b.json", status=2).stderr
    assert "truncated" in tokenize_bytes(tmp_path, "c.json", status=2).stderr


def test_a_rerun_after_a_kill_removes_the_leftovers(folder, alone):
    arguments = command("lm-tokenize", "--tokenizer=bytes", "--output=out", "--stdin_name=b", "in/a.json.gz", "-")
    with subprocess.Popen(arguments, cwd=folder, env=ENVIRONMENT, stdin=subprocess.PIPE) as stalled:
        stalled.stdin.write(INPUTS["b.jsonl"][:1_000_000])
        stalled.stdin.flush()
        while not list(folder.glob("out/b.h5*")) or not (folder / "out/a.bin").exists():
            assert stalled.poll() is None
            time.sleep(0.01)
        assert remade(folder) == "bcde"
        leftovers = set(outputs_in(folder / "out")) - set(alone)
        stalled.kill()
    assert len(leftovers) == 2, "a living process keeps its files"
    others = {f"other.bin.partial-{stalled.pid}": b"another task's", "b.bin.partial-notes": b"the user's"}
    write_files(folder / "out", others)
    assert remade(folder) == ""
    assert outputs_in(folder / "out") == alone | others


def test_long_records_take_no_more_memory_with_more_threads(tmp_path):
    (tmp_path / "x").write_bytes(gzip.compress(json_lines(["word " * 3_500_000]), 1) * 4)
    assert peak_mebibytes(tmp_path, 4, 4) < 1.5 * peak_mebibytes(tmp_path, 1, 4)


@pytest.mark.parametrize("start", [b"", b"["])
def test_memory_does_not_grow_with_the_input(tmp_path, start):
    piece = gzip.compress(json_lines(TEXTS["a"]).replace(b"\n", b",\n" if start else b"\n"), 1)
    peaks = []
    for pieces in 3, 30:
        (tmp_path / "x").write_bytes(gzip.compress(start) + piece * pieces + gzip.compress(b"]" if start else b""))
        peaks.append(peak_mebibytes(tmp_path, 2, 4000 * pieces))
    assert peaks[1] < peaks[0] + 20 and peaks[1] < 300
