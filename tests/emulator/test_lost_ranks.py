"""A rank that freezes or dies while the other's card waits for it in NCCL."""

import re
import subprocess
from signal import SIGKILL, SIGSTOP

from support import emulated
from support.programs import ENVIRONMENT, command, full_only
from support.rank_faults import UNNOTICED, Fault, errors, with_faults


def fail_in_update_3(small, save_dir, number, haste=1, timeout=100, ranks=2, changes=None, **knobs):
    """Between its micro-batches, before the second rank has begun any collective."""
    options = {"data_path": small.tokens, "layout": "stream", "max_length": 16, "total_batch_size": 4, "batch_size": 1}
    options |= changes or {}
    arguments = small.arguments(
        save_dir, options | {"save_every": 1, "background_save": False, "watchdog_timeout": timeout}
    )
    faults = Fault(1, "next_read", 2, "signal", number), Fault(0, "next_read", 2, "hurry", haste)
    prefix = with_faults(*faults, before=[*UNNOTICED, *emulated.prefix(**knobs)])
    words = command("lm-train", *arguments, ranks=ranks, prefix=prefix)
    result = subprocess.run(words, capture_output=True, text=True, env=ENVIRONMENT, timeout=200)
    error, *others = errors(result.stderr)
    assert len(others) <= ranks - 2, result.stderr
    assert sorted(path.name for path in save_dir.glob("model_*")) == ["model_1", "model_2"], result.stderr
    return result.returncode, error


def test_nccl_s_own_report_of_a_dead_rank_ends_the_job(small, tmp_path):
    status, error = fail_in_update_3(small, tmp_path, SIGKILL)
    assert status == 1 and re.search(r"in step 3: NCCL's all-reduce failed: remote process exited", error)


@full_only
def test_a_dead_rank_is_seen_in_a_group_s_communicator(small, tmp_path):
    changes = {"shard_group_size": 2, "total_batch_size": 8}
    status, error = fail_in_update_3(small, tmp_path, SIGKILL, ranks=4, changes=changes)
    assert status == 1 and re.search(r"in step 3: NCCL's [a-z, -]+ failed: remote process exited", error)


@full_only
def test_the_abort_frees_a_card_that_waits_for_a_frozen_rank(small, tmp_path):
    status, error = fail_in_update_3(small, tmp_path, SIGSTOP, timeout=10)
    assert status == 1 and "in step 3: waited for 10s in NCCL's all-reduce" in error


def test_the_second_deadline_ends_a_process_whose_abort_hangs(small, tmp_path):
    """The launcher chooses the status of a job whose rank has left without MPI_Abort."""
    status, error = fail_in_update_3(small, tmp_path, SIGSTOP, haste=50, abort="hangs")
    assert status not in (0, 2, 75, emulated.FAULT) and "in step 3: waited for 1m40s in NCCL's all-reduce" in error


def test_a_network_that_drops_nccl_s_packets_gets_the_ordinary_time_out(small, tmp_path):
    prefix = with_faults(Fault(0, "all_reduce", 1, "hurry", 50), before=emulated.prefix(outage="packets"))
    words = command("lm-train", *small.arguments(tmp_path, {"watchdog_timeout": 100}), ranks=2, prefix=prefix)
    result = subprocess.run(words, capture_output=True, text=True, env=ENVIRONMENT, timeout=200)
    (error,) = errors(result.stderr)
    assert result.returncode not in (0, 2, 75) and "waited for 1m40s in NCCL's start-up" in error
