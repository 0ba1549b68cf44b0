"""A checkpoint does not depend on the ranks, the sharding mode or the device that wrote it or read it."""

import json
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import emulated
from support.comparisons import TOLERANCES
from support.device_runs import check_resume
from support.draws import XXHASH
from support.methods import LAST_EVENT, UPDATES, options_of
from support.programs import FULL
from support.results import checkpoint_state, reseal, update_metrics
from support.small_run import CONFIG, folder_bytes, metrics

STOP = 2  # every refresh, merge and reset is still to come
# Three ranks each get some blocks of this embedding, and the last block is cut short.
EIGHT_BIT = {"intermediate_size": 275, "vocab_size": 900}
# name: (a method of support/methods.py, changes to its options)
CASES = {
    "8bit_256": ("adam8bit", {"model": EIGHT_BIT, "adam8bit_block_size": 256}),
    "8bit_2048": ("galore_adamw8bit", {"model": EIGHT_BIT}),
    "adafactor": ("galore_adafactor", {}),
    "spam": ("spam_adamw", {}),
    "stable_spam": ("stable_spam_adamw", {}),
    "sltrain": ("sltrain", {}),
    "golore": ("golore", {}),
    "relora": ("relora", {}),
    "fira": ("fira_adamw", {}),
    "muon": ("muon", {}),
    "tied": ("adamw", {"model": {"tie_word_embeddings": True}}),
    "bf16_state": ("galore_adamw", {"dtype": "bfloat16", "state_dtype": "bfloat16"}),
    "bf16_weights": ("adamw", {"dtype": "bfloat16", "state_dtype": "bfloat16", "master_weights": "false"}),
}
# In fp16 this scale overflows, so the next update is skipped and changes nothing.
IDLE = {"dtype": "float16", "loss_scale": 2**40, "stop_after": STOP + 1, "status": 75}


def cases(*sample, leave_out=()):
    return pytest.mark.parametrize("case", [case for case in CASES if case not in leave_out] if FULL else sample)


@dataclass
class Stopped:
    save_dir: Path
    options: dict

    def copy(self, save_dir):
        return shutil.copytree(self.save_dir, save_dir)


@pytest.fixture(scope="module")
def stopped(small, tmp_path_factory):
    """Gives a case's run on 3 ranks under `full`, stopped after update STOP."""

    @cache
    def train(case):
        folder, (method, changes) = tmp_path_factory.mktemp(case), CASES[case]
        options = options_of(method, folder, **changes)
        small.train(folder / "run", ranks=3, sharding="full", stop_after=STOP, status=75, **options)
        return Stopped(folder / "run", options)

    return train


@pytest.fixture(scope="module")
def unbroken(small, stopped):
    """Gives the save_dir of the same run, never stopped."""

    @cache
    def train(case):
        save_dir = stopped(case).save_dir.with_name("unbroken")
        small.train(save_dir, ranks=3, sharding="full", **stopped(case).options)
        return save_dir

    return train


def two_gpus():
    return {"ranks": 2, "device": "cuda", "prefix": emulated.prefix(devices=2)}


def check_same_course(save_dir, expected_dir, dtype="float32"):
    found, expected = update_metrics(save_dir), update_metrics(expected_dir)
    assert [line["tokens_seen"] for line in found] == [line["tokens_seen"] for line in expected]
    tolerance = TOLERANCES[dtype]["loss"]
    assert [line["loss"] for line in found] == pytest.approx([line["loss"] for line in expected], abs=tolerance)


def check_same_tensor_files(folder, expected_folder):
    found, expected = ({path.name: path.read_bytes() for path in f.glob("*.h5")} for f in (folder, expected_folder))
    assert expected and [name for name in found | expected if found.get(name) != expected.get(name)] == []


def check_idle_copy(small, save_dir, source, options, **launch):
    small.train(save_dir, **options | IDLE, continue_from=source / f"model_{STOP}", **launch)
    assert [line["skipped_updates"] for line in metrics(save_dir)] == [1]
    check_same_tensor_files(save_dir / f"model_{STOP + 1}", source / f"model_{STOP}")


@cases("tied")
def test_a_run_from_three_ranks_goes_on_under_other_modes(case, stopped, unbroken, small, tmp_path):
    run = stopped(case)
    for ranks, sharding in [(1, "none"), (2, "optimizer")] + [(1, "optimizer"), (2, "none")] * FULL:
        save_dir = run.copy(tmp_path / f"{ranks}-{sharding}")
        assert "resuming from" in small.train(save_dir, ranks=ranks, sharding=sharding, **run.options).stderr
        check_same_course(save_dir, unbroken(case), run.options.get("dtype", "float32"))


@cases("8bit_256", leave_out=["bf16_weights"])  # fp16 needs master weights
def test_loading_and_saving_under_another_mode_changes_no_byte(case, stopped, small, tmp_path):
    run = stopped(case)
    for ranks, sharding in [(2, "optimizer")] + [(1, "none"), (3, "none"), (2, "full")] * FULL:
        check_idle_copy(
            small, tmp_path / f"{ranks}-{sharding}", run.save_dir, run.options, ranks=ranks, sharding=sharding
        )
    if FULL:
        short = run.options | {"total_batch_size": 2}
        check_idle_copy(small, tmp_path / "gpus", run.save_dir, short, sharding="optimizer", **two_gpus())


@cases("bf16_weights")
def test_a_stopped_sharded_run_has_the_bits_of_the_unbroken_one(case, stopped, unbroken, small, tmp_path):
    run = stopped(case)
    assert "resuming from" in small.train(run.copy(tmp_path / "full"), ranks=3, sharding="full", **run.options).stderr
    assert metrics(tmp_path / "full") == metrics(unbroken(case))
    check_same_tensor_files(tmp_path / "full" / f"model_{UPDATES}", unbroken(case) / f"model_{UPDATES}")
    if FULL:
        check_resume(small, tmp_path, run.options | {"ranks": 2, "sharding": "optimizer"}, stop=LAST_EVENT)


def test_from_four_ranks_to_one_two_and_more_than_there_are_files(small, tmp_path):
    options = options_of("adamw", tmp_path)
    small.train(tmp_path / "alone", **options)
    small.train(tmp_path / "four", ranks=4, sharding="full", stop_after=STOP, status=75, **options)
    assert len(list(tmp_path.glob(f"four/model_{STOP}/*.h5"))) == 6
    for ranks, sharding in [(8, "full")] + [(1, "full"), (2, "none"), (8, "optimizer")] * FULL:
        save_dir = shutil.copytree(tmp_path / "four", tmp_path / f"{ranks}-{sharding}")
        small.train(save_dir, ranks=ranks, sharding=sharding, stop_after=STOP + 2, status=75, **options)
        small.train(save_dir, **options)  # reads what those ranks saved
        check_same_course(save_dir, tmp_path / "alone")


@pytest.mark.parametrize("case", ["tied", "sltrain", "bf16_weights"] if FULL else ["tied"])
def test_a_run_moves_to_gpus_and_back(case, stopped, unbroken, small, tmp_path):
    run = stopped(case)
    save_dir = run.copy(tmp_path / "moved")
    small.train(save_dir, **run.options, sharding="full", stop_after=STOP + 1, status=75, **two_gpus())
    small.train(save_dir, **run.options, ranks=2, sharding="optimizer", device="cpu")
    check_same_course(save_dir, unbroken(case), run.options.get("dtype", "float32"))


def test_all_ranks_take_a_warm_start_when_one_rank_s_state_has_another_shape(stopped, small, tmp_path):
    run = stopped("8bit_256")
    source = run.copy(tmp_path / "source")
    with h5py.File(source / f"model_{STOP}" / "optimizer-00001.h5", "r+") as file:
        file.move("model.layers.0.mlp.up_proj.weight.exp_avg", "model.layers.0.mlp.up_proj.weight.exp_avG")
    reseal(source / f"model_{STOP}")
    options = run.options | {"continue_from": source / f"model_{STOP}", "stop_after": STOP + 1, "status": 75}
    assert "warm start" in small.train(tmp_path / "warm", ranks=3, sharding="full", **options).stderr
    state = checkpoint_state(tmp_path / "warm", STOP + 1)
    assert {int(arrays["step"][0]) for arrays in state.values()} == {1}


@pytest.mark.parametrize("name", ["lm_head.weight.exp_avg_sq"] + ["lm_head.weight"] * FULL)
def test_damage_in_the_last_rank_s_rows_is_named_once(name, stopped, small, tmp_path):
    run = stopped("8bit_256")
    path = run.copy(tmp_path / "run") / f"model_{STOP}" / f"{'optimizer' if 'exp' in name else 'weights'}-00002.h5"
    with h5py.File(path, "r+") as file:
        file[name][-1, -1] = 1 if file[name][-1, -1] != 1 else 2
    small.refuse(tmp_path / "run", [path, "checksum"], ranks=3, sharding="full", **run.options)


def check_failed_save(small, save_dir, saying, **options):
    """The checkpoint of update STOP is all that stays."""
    kept = folder_bytes(save_dir / f"model_{STOP}")
    lines = small.train(save_dir, stop_after=STOP + 1, status=1, **options).stderr.splitlines()
    assert [line for line in lines if saying in line] == lines[-1:], lines
    assert [path.name for path in save_dir.glob("model_*")] == [f"model_{STOP}"]
    assert folder_bytes(save_dir / f"model_{STOP}") == kept


def test_a_weight_that_is_not_finite_on_the_last_rank_stops_the_save(stopped, small, tmp_path):
    """No token has the embedding's last row, so only the save can notice."""
    run, name = stopped("8bit_256"), "model.embed_tokens.weight"
    with h5py.File(run.copy(tmp_path / "run") / f"model_{STOP}" / "weights-00000.h5", "r+") as file:
        file[name][-1, -1] = np.inf
        data = file[name][()].tobytes()
        file[name].attrs.modify("checksum", f"{XXHASH.XXH3_64bits(data, len(data)):016x}")
    reseal(tmp_path / "run" / f"model_{STOP}")
    check_failed_save(small, tmp_path / "run", f"{name}: not finite", ranks=3, sharding="full", **run.options)


def test_files_of_many_rounds_and_a_full_disk_on_the_second_rank(small, tmp_path):
    """The embedding and the head are 13 MB each. Rank 1 writes the head's state, and may write no file over 16 MiB."""
    config = tmp_path / "large.json"
    config.write_text(json.dumps(CONFIG | {"vocab_size": 80001, "num_hidden_layers": 1}))
    options = {"model_config": config, "total_batch_size": 2, "max_length": 4, "layout": "stream"}
    small.train(tmp_path / "run", ranks=3, sharding="full", stop_after=STOP, status=75, **options)
    check_idle_copy(small, tmp_path / "alone", tmp_path / "run", options)

    limit = 'if [ "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}" = 1 ]; then ulimit -f 16384; fi; exec "$@"'
    launch = {"ranks": 3, "sharding": "optimizer", "prefix": ["bash", "-c", limit, "limited"]}
    check_failed_save(small, tmp_path / "run", ".h5: cannot write: File too large", **options, **launch)
