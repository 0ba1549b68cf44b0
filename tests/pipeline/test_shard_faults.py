"""lm-shard on a disk that is too small or fails, and when it is killed."""

import errno
import json
import os
import shutil
import signal

import pytest
from support.file_faults import CHANGES, NEEDING_SPACE, outcome, running, stages_in, with_file_fault
from support.programs import run
from support.sampling import sample
from support.token_files import END, contents, header, random_tokens, shard, texts, tokenize, write_bare


class Replacement:
    """A dataset of five shards that is to give way to one of three."""

    def __init__(self, folder):
        self.older, self.newer, self.place = folder / "older", folder / "newer", folder / "place"
        self.input = tokenize(folder / "in.bin", texts("t", 100))
        shard("--output", self.older / "x.h5", "--shard_tokens", 3000, "--seed", 1, self.input)
        self.reset()
        run("lm-shard", *self.arguments(), prefix=self.fault(CHANGES, trace=folder / "trace"))
        self.place.rename(self.newer)
        self.trace = folder / "trace"
        self.hashes = [self.data_hash(self.older), self.data_hash(self.newer)]

    def arguments(self):
        return ["--output", self.place / "x.h5", "--shard_tokens", 5000, self.input]

    def fault(self, calls, **settings):
        return with_file_fault(calls=calls, place=self.place, **settings)

    def reset(self):
        shutil.rmtree(self.place, ignore_errors=True)
        shutil.copytree(self.older, self.place)

    def data_hash(self, folder):
        run("lm-shard", "verify", folder / "x.h5")
        return json.loads(run("lm-shard", "info", "--json", folder / "x.h5").stdout)["data_hash"]

    def stages(self, every):
        """A sample, and all of those from the index's rename on. Each comes with whether that rename is over."""
        stages = stages_in(self.trace, self.place)
        [turn] = [stage.occurrence for stage in stages if stage[1:] == ("rename", "x.h5.partial")]
        before = [stage for stage in stages if stage.occurrence < turn]
        chosen = sample(before, every) + stages[len(before) :]
        return [(stage, stage.occurrence > turn) for stage in chosen]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Replacement(tmp_path_factory.mktemp("replacement"))


def test_a_kill_leaves_one_whole_dataset_and_the_next_run_tidies_up(job):
    assert len(contents(job.older)) == 6 and len(contents(job.newer)) == 4
    for stage, replaced in job.stages(6):
        job.reset()
        fault = job.fault(CHANGES, action="kill", occurrence=stage.occurrence)
        run("lm-shard", *job.arguments(), prefix=fault, status=-signal.SIGKILL)
        assert job.data_hash(job.place) == job.hashes[replaced], stage
        run("lm-shard", *job.arguments())
        assert contents(job.place) == contents(job.newer), stage


def test_a_full_disk_leaves_the_older_dataset_alone_or_the_newer_whole(job):
    for stage, replaced in job.stages(3):
        spool_is_read = stage.call == "close" and "offsets" in stage.path
        if stage.call not in NEEDING_SPACE or spool_is_read:
            continue
        job.reset()
        fault = job.fault(CHANGES, action="fail", amount=errno.ENOSPC, occurrence=stage.occurrence)
        log = run("lm-shard", *job.arguments(), prefix=fault, status=1).stderr
        assert log.count("\n") == 1 and "No space left" in log, stage
        assert job.data_hash(job.place) == job.hashes[1] if replaced else contents(job.place) == contents(job.older)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing(tmp_path, number):
    bare = write_bare(tmp_path / "in.bin", random_tokens(1_000_000, 100))
    arguments = ["--output", tmp_path / "new" / "x.h5", "--eos_token_id", END, "--shard_tokens", "100K", bare]
    fault = with_file_fault(calls="create", place="x-00003.bin", action="stop")
    with running("lm-shard", *arguments, prefix=["env", "--default-signal", *fault]) as process:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        status, log = outcome(process)
    assert status == -number and "nothing was written" in log
    assert set(contents(tmp_path)) == {"in.bin"}


def test_free_space_is_checked_before_a_token_is_read(tmp_path):
    """Reading this input would end in a refusal, since it holds no end token."""
    bare, free = tmp_path / "in.bin", shutil.disk_usage(tmp_path).free
    bare.write_bytes(header("argonne", 0))
    os.truncate(bare, free * 99 // 400 * 4)  # it would fit, but for the temporary files
    arguments = ["--output", tmp_path / "new" / "x.h5", "--eos_token_id", 1, "--shard_tokens", "10B", bare]
    [line] = run("lm-shard", *arguments, status=1).stderr.splitlines()
    assert "of free space" in line and "for temporary files" in line
    assert set(path.name for path in tmp_path.iterdir()) == {"in.bin"}
