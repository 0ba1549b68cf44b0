"""The programs need neither file locks nor a network, and miss a shard before they train."""

import errno
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from support.file_faults import outcome, running, stages_in, with_file_fault
from support.programs import FULL, run
from support.small_run import folder_bytes

CRAY_NO_LOCKS = 524
HDF5_SETTINGS = {"HDF5_USE_FILE_LOCKING": "TRUE", "HDF5_DRIVER": "split", "HDF5_VOL_CONNECTOR": "absent"}


def run_pipeline(small, folder, **launch):
    dataset, save_dir = folder / "data" / "train.h5", folder / "run"
    run("lm-tokenize", "--tokenizer", "bytes", "--output", folder, small.tokens.with_suffix(".jsonl"), **launch)
    run("lm-shard", "--output", dataset, folder / "train.bin", **launch)
    small.train(save_dir, data_path=dataset, stop_after=6, status=75, **launch)
    small.train(save_dir, data_path=dataset, **launch)
    run("lm-eval", "--checkpoint", save_dir, "--data_path", dataset, "--max_tokens", 100, **launch)
    run("lm-convert", save_dir, folder / "export", **launch)


@pytest.mark.parametrize(("code", "env"), [(errno.ENOLCK, {}), (CRAY_NO_LOCKS, {}), (errno.ENOSYS, HDF5_SETTINGS)])
def test_no_program_locks_a_file_or_opens_a_connection(small, tmp_path, code, env):
    trace = tmp_path / "trace"
    run_pipeline(
        small,
        tmp_path,
        env=env,
        prefix=with_file_fault(calls="lock connect", action="fail_from", amount=code, trace=trace),
    )
    assert trace.read_text() == ""


def test_the_fault_stops_a_reader_that_locks(small):
    prefix = with_file_fault(calls="lock", place=small.dataset, action="fail_from", amount=errno.ENOLCK)
    script = "import h5py, sys; h5py.File(sys.argv[1], locking=True)"
    result = subprocess.run([*prefix, sys.executable, "-c", script, small.dataset], capture_output=True, text=True)
    assert result.returncode == 1 and "errno = 37" in result.stderr


def test_a_file_system_that_stops_answering_is_not_taken_for_a_damaged_index(small, tmp_path):
    """A job tries again after status 1, and stops for good after 2."""
    trace, reads = tmp_path / "trace", {"calls": "read", "place": small.dataset}
    run("lm-shard", "show", small.dataset, prefix=with_file_fault(**reads, trace=trace))
    count = len(trace.read_text().splitlines())
    assert count > 10
    for occurrence in range(1, count + 1):
        prefix = with_file_fault(**reads, occurrence=occurrence, action="fail_from", amount=errno.ESTALE)
        (line,) = run("lm-shard", "show", small.dataset, prefix=prefix, status=1).stderr.splitlines()
        assert f"{small.dataset}: " in line and "Stale file handle" in line


def readers_of_inputs(small, finished, folder):
    """Commands whose inputs all lie in folder/inputs, and which write to folder/out, unless they resume."""
    inputs, out = folder / "inputs", folder / "out"
    save_dir, data = shutil.copytree(finished, inputs / "run"), inputs / "data"
    shutil.rmtree(save_dir / "model_6")
    data.mkdir()
    for suffix in (".jsonl", ".bin", ".h5"):
        shutil.copy(small.tokens.with_suffix(suffix), data)
    return {
        "tokenize": ["lm-tokenize", "--tokenizer", save_dir / "model_12", "--output", out, data / "train.jsonl"],
        "shard": ["lm-shard", "--output", out / "train.h5", data],
        "resume": ["lm-train", *small.arguments(save_dir, {"plan": "true"})],
        "score": ["lm-eval", "--checkpoint", finished, "--data_path", data / "train.bin", "--max_tokens", 50],
        "compare": ["lm-eval", "compare", save_dir],
        "convert": ["lm-convert", save_dir, out],
    }


@pytest.mark.parametrize("reader", ["tokenize", "shard", "resume", "score", "compare", "convert"])
def test_a_failing_file_system_is_not_taken_for_bad_or_missing_input(small, finished, tmp_path, reader):
    words, trace = readers_of_inputs(small, finished, tmp_path)[reader], tmp_path / "trace"
    calls = {"calls": "stat list open", "place": tmp_path / "inputs"}
    run(*words, prefix=with_file_fault(**calls, trace=trace))
    stages = stages_in(trace, tmp_path)
    while stages[-1].call == "stat" and stages[-1].path == stages[-2].path:  # the size of an open file is only a hint
        stages.pop()
    assert {stage.call for stage in stages} >= {"stat", "open"}
    firsts = {stage.call: stage for stage in reversed(stages)}
    for stage in stages if FULL else [*firsts.values(), stages[-1]]:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        code = (errno.EIO, errno.ESTALE)[stage.occurrence % 2]
        prefix = with_file_fault(**calls, occurrence=stage.occurrence, action="fail_from", amount=code)
        line = run(*words, prefix=prefix, status=1).stderr.splitlines()[-1]
        assert str(tmp_path / "inputs") in line and os.strerror(code) in line, stage


@pytest.mark.parametrize("call", ["stat", "read"])
def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged(small, finished, tmp_path, call):
    save_dir = shutil.copytree(finished, tmp_path / "run")
    prefix = with_file_fault(calls=call, place="/weights-0", action="fail_from", amount=errno.ESTALE)
    line = small.train(save_dir, prefix=prefix, status=1).stderr.splitlines()[-1]
    assert "model_12/weights-0" in line and "Stale file handle" in line
    assert folder_bytes(save_dir) == folder_bytes(finished)
    run("lm-convert", save_dir / "model_6", tmp_path / "export", prefix=prefix, status=1)


def test_a_file_size_limit_gives_one_line(finished, tmp_path):
    """MPI's shared memory needs larger files than lm-eval writes, so its case is one that starts no MPI."""
    limited = ["sh", "-c", 'ulimit -f 1; exec "$@" >"$0"', tmp_path / "stdout"]
    for words in (["lm-convert", finished, tmp_path / "export"], ["lm-eval", "--help"]):
        (line,) = run(*words, prefix=limited, status=1).stderr.splitlines()
        assert "File too large" in line


def test_many_readers_share_read_only_data_and_a_checkpoint(small, finished, tmp_path):
    dataset = shutil.copytree(small.dataset.parent, tmp_path / "data") / small.dataset.name
    for path in dataset.parent.iterdir():
        path.chmod(0o444)
    prefix = with_file_fault(calls="lock", action="fail_from", amount=CRAY_NO_LOCKS)
    arguments = ["--checkpoint", finished, "--data_path", dataset, "--max_tokens", 500, "--threads", 1]
    with ExitStack() as stack:
        readers = [stack.enter_context(running("lm-eval", *arguments, prefix=prefix)) for _ in range(4)]
        assert [outcome(reader)[0] for reader in readers] == [0] * 4


def test_a_shard_that_has_gone_between_two_jobs_is_named_before_an_update(small, tmp_path):
    dataset, save_dir = shutil.copytree(small.dataset.parent, tmp_path / "data") / small.dataset.name, tmp_path / "run"
    options = {"data_path": dataset, "shuffle": "false", "total_batch_size": 2}
    small.train(save_dir, stop_after=1, status=75, **options)
    last, before = max(dataset.parent.glob("*.bin")), folder_bytes(save_dir)
    last.unlink()
    small.refuse(save_dir, [last, "missing"], ranks=2, **options)
    assert folder_bytes(save_dir) == before
