"""A resume is a seek: it repeats no row, and its work does not grow with the update.

The work is measured as the bytes that a resume reads, so nothing is timed.
"""

import json
import os
import shutil
from itertools import cycle, pairwise
from pathlib import Path

import h5py
import pytest
from support.draws import XXHASH
from support.file_faults import outcome, running
from support.methods import METHODS, options_of
from support.programs import run
from support.results import reseal, update_metrics
from support.sampling import sample
from support.tokenizing import json_lines

EARLY, LATE, BEYOND_ANY_REPLAY = 10, 10**6 + 2, 10**11 + 2  # each is 2 past the methods' period of 4
SCHEDULERS = ["linear", "wsd", "cosine", "cosine_restarts", "cosine_quick_recovery"]
SCHEDULERS += ["cosine_floor", "cosine_nanogpt", "cosine_loro", "constant"]


def test_each_row_comes_once_an_epoch_across_restarts(small, tmp_path):
    """A row is known by its length."""
    rows = 14
    (tmp_path / "rows.jsonl").write_bytes(json_lines("x" * length for length in range(1, rows + 1)))
    run("lm-tokenize", "--tokenizer", "bytes", "--output", tmp_path, tmp_path / "rows.jsonl")
    options = {"data_path": tmp_path / "rows.bin", "total_batch_size": 1, "num_training_steps": None, "max_epochs": 3}
    for stop in (5, rows, rows + 3):
        small.train(tmp_path / "run", stop_after=stop, status=75, **options)
    small.train(tmp_path / "run", **options)
    seen = [0] + [line["tokens_seen"] for line in update_metrics(tmp_path / "run")]
    taken = [after - before - 1 for before, after in pairwise(seen)]
    epochs = [tuple(taken[first : first + rows]) for first in range(0, len(taken), rows)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(1, rows + 1))] * 3 and len(set(epochs)) == 3


@pytest.fixture(scope="module")
def long_metrics(tmp_path_factory):
    """Tests link to it. A resume drops the line that the one before has added."""
    path = tmp_path_factory.mktemp("long") / "metrics.jsonl"
    path.write_text("".join(f'{{"update_step": {step}, "loss": 1}}\n' for step in range(1, LATE + 1)))
    yield path
    path.unlink()


def move_on(early, save_dir, update):
    """A save_dir as the run in `early` would have left it at a later update, but for its metrics."""
    checkpoint = shutil.copytree(early / f"model_{EARLY}", save_dir / f"model_{update}")
    for path in checkpoint.glob("optimizer-*.h5"):
        with h5py.File(path, "r+") as file:
            for counter in (array for name, array in file.items() if name.endswith(".step")):
                counter[0] += update - EARLY
                counter.attrs.modify("checksum", f"{XXHASH.XXH3_64bits(counter[()].tobytes(), 8):016x}")
    rows = json.loads((checkpoint / "training_state.json").read_text())["rows_seen"]
    reseal(checkpoint, update_step=update, rows_seen=rows // EARLY * update)
    shutil.copy(early / "settings.json", save_dir)


def reading_of_one_update(small, save_dir, update, options):
    """The bytes and the calls that the kernel has counted for a process that resumes after `update`."""
    with running("lm-train", *small.arguments(save_dir, options | {"stop_after": update + 1})) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        counts = dict(line.split(": ") for line in Path(f"/proc/{process.pid}/io").read_text().splitlines())
        status, log = outcome(process)
    assert status == 75 and f"resuming from {save_dir}/model_{update}" in log, log
    return {"bytes": int(counts["rchar"]), "calls": int(counts["syscr"])}


@pytest.mark.parametrize(("method", "scheduler"), sample(zip(METHODS, cycle(SCHEDULERS)), 5))
def test_a_late_resume_does_no_more_than_an_early_one(small, long_metrics, tmp_path, method, scheduler):
    """Reading is counted. Anything computed once for each past update would not end at update 10^11."""
    options = options_of(method, tmp_path, scheduler=scheduler, cycle_length=8, num_training_steps=10**12)
    options |= {"restart_warmup_steps": 2, "recovery_steps": 2, "layout": "stream"}
    small.train(tmp_path / "early", stop_after=EARLY, status=75, **options)
    work = {}
    for update in (EARLY, LATE, BEYOND_ANY_REPLAY):
        save_dir = tmp_path / str(update)
        move_on(tmp_path / "early", save_dir, update)
        if update == LATE:
            os.link(long_metrics, save_dir / "metrics.jsonl")
        else:
            shutil.copy(tmp_path / "early" / "metrics.jsonl", save_dir)
        work[update] = reading_of_one_update(small, save_dir, update, options)
    assert work[EARLY]["bytes"] > 0
    for update in (LATE, BEYOND_ANY_REPLAY):
        assert work[update]["bytes"] <= work[EARLY]["bytes"] + 20_000, work
        assert work[update]["calls"] <= work[EARLY]["calls"] + 30, work
    with open(long_metrics, "rb") as file:
        file.seek(-1000, os.SEEK_END)
        assert [json.loads(line)["update_step"] for line in file.readlines()[-3:]] == [LATE - 1, LATE, LATE + 1]
