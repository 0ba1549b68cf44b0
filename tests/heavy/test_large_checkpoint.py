"""Sizes past 32 bits, in a checkpoint and in an HDF5 array."""

import filecmp
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors import safe_open
from support.programs import run
from support.results import evaluate
from support.small_run import CONFIG, metrics

VOCABULARY, WIDTH, LENGTH = 11_200_001, 48, 4  # the embedding is just over 2^31 bytes
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def folder(tmp_path):
    """pytest would keep the gigabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def need(folder, memory_gb, disk_gb):
    line = next(line for line in Path("/proc/meminfo").read_text().splitlines() if line.startswith("MemAvailable"))
    if int(line.split()[1]) * 1024 < memory_gb * 1e9 or shutil.disk_usage(folder).free < disk_gb * 1e9:
        pytest.skip(f"needs {memory_gb} GB of free memory and {disk_gb} GB of free disk")


def test_a_checkpoint_above_4_gib_round_trips_and_is_scored_and_exported(small, folder):
    need(folder, memory_gb=17, disk_gb=15)  # what the two ranks plan; they touch under 12 GB of it
    config, saved, copy = folder / "config.json", folder / "saved" / "model_1", folder / "copy" / "model_2"
    model = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 1, "tie_word_embeddings": True}
    config.write_text(json.dumps(CONFIG | model))
    options = {"model_config": config, "data_path": small.tokens, "layout": "stream", "shuffle": "false"}
    options |= {"max_length": LENGTH, "total_batch_size": 1, "batch_size": 1, "state_dtype": "bfloat16", "status": 75}

    # The warm-up gives update 1 a rate of 0, so the saved weights are those that its loss was taken with.
    small.train(saved.parent, stop_after=1, **options)
    assert (saved / "optimizer-00000.h5").stat().st_size > 2**32
    with h5py.File(saved / "weights-00000.h5") as weights, h5py.File(saved / "optimizer-00000.h5") as state:
        assert weights[EMBEDDING].nbytes > 2**31
        ends = {rows: weights[EMBEDDING][rows[0] : rows[1]] for rows in [(0, 1000), (VOCABULARY - 1000, VOCABULARY)]}
        assert ends[VOCABULARY - 1000, VOCABULARY].std() == pytest.approx(CONFIG["initializer_range"], rel=0.02)
        assert (state[f"{EMBEDDING}.exp_avg_sq"][-1000:] > 0).all()

    # At this scale the update overflows and is skipped, so two ranks save what they have loaded.
    idle = {"dtype": "float16", "loss_scale": 2**40, "stop_after": 2}
    small.train(copy.parent, continue_from=saved, ranks=2, sharding="optimizer", **idle, **options)
    assert [line["skipped_updates"] for line in metrics(copy.parent)] == [1]
    names = sorted(path.name for path in saved.glob("*.h5"))
    assert len(names) == 6 and filecmp.cmpfiles(saved, copy, names, shallow=False)[0] == names
    shutil.rmtree(copy)

    score = evaluate(saved, small.tokens, "stream", LENGTH, LENGTH, "--batch_size", 1)
    assert score["tokens"] == LENGTH and score["loss"] == pytest.approx(metrics(saved.parent)[0]["loss"], abs=1e-5)

    run("lm-convert", saved, folder / "export", "--dtype", "float32")
    with (
        safe_open(folder / "export" / "model.safetensors", "np") as export,
        h5py.File(saved / "weights-00002.h5") as last,
    ):
        for (first, end), values in ends.items():
            assert np.array_equal(export.get_slice(EMBEDDING)[first:end], values)
        assert np.array_equal(export.get_tensor("model.norm.weight"), last["model.norm.weight"][()])


@pytest.mark.parametrize(("rows", "columns"), [(65_537, 32_771), (1, 2**31 + 9_000_000)])
def test_an_array_of_more_than_2_to_the_31_entries(folder, rows, columns):
    need(folder, memory_gb=1, disk_gb=3)
    run("long_array", folder / "long.h5", rows, columns)
    entries = rows * columns
    with h5py.File(folder / "long.h5") as file:
        assert file["array"].shape == (rows, columns) and entries - 30_000 > 2**31
        assert np.array_equal(file["array"][-1, -30_000:], np.arange(entries - 30_000, entries) % 251)
