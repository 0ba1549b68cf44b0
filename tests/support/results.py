"""Reads what lm-train and lm-eval produce."""

import json
import struct

import h5py
import numpy as np

from support.draws import XXHASH
from support.programs import run


def update_metrics(save_dir):
    """The lines of metrics.jsonl that record an update, checked to be complete and in order."""
    lines = map(json.loads, (save_dir / "metrics.jsonl").read_text().splitlines())
    updates = [line for line in lines if "loss" in line]
    assert [line["update_step"] for line in updates] == list(range(1, len(updates) + 1))
    return updates


def checkpoint_arrays(save_dir, step, kind):
    arrays = {}
    for path in sorted((save_dir / f"model_{step}").glob(f"{kind}-*.h5")):
        with h5py.File(path, "r") as file:
            assert not arrays.keys() & file.keys()
            arrays.update((name, array[()]) for name, array in file.items())
    assert arrays, f"{save_dir} has no {kind} files for update {step}"
    return arrays


def checkpoint_weights(save_dir, step):
    return checkpoint_arrays(save_dir, step, "weights")


def checkpoint_state(save_dir, step):
    """The optimizer's arrays, by parameter and then by their own name."""
    state = {}
    for name, array in checkpoint_arrays(save_dir, step, "optimizer").items():
        parameter, key = name.rsplit(".", 1)
        state.setdefault(parameter, {})[key] = array
    return state


def weight_errors(save_dir, expected_dir, step):
    """Each tensor's, relative to the distance that it moved since update 1, or for a frozen one to 1e-4 of its norm."""
    ours, theirs, first = (
        checkpoint_weights(*at) for at in ((save_dir, step), (expected_dir, step), (expected_dir, 1))
    )
    moved = {name: np.linalg.norm(theirs[name] - first[name]) or 1e-4 * np.linalg.norm(first[name]) for name in first}
    errors = {name: np.linalg.norm(ours[name] - theirs[name]) for name in first}
    return {name: error / moved[name] if error != 0 else 0 for name, error in errors.items()}


def evaluate(checkpoint, data_path, layout, length, targets, *options, **launch):
    arguments = ["--checkpoint", checkpoint, "--data_path", data_path, "--layout", layout, "--max_length", length]
    return json.loads(run("lm-eval", *arguments, "--max_tokens", targets, "--json", *options, **launch).stdout)


def saved_settings(save_dir):
    return json.loads((save_dir / "settings.json").read_text())


def resolved_options(*arguments, **launch):
    return json.loads(run("lm-train", *arguments, "--print_options", **launch).stdout)


def json_checksum(value, seed=0):
    """This is lm_json_checksum. The numbers added to the seed are jansson's types."""

    def xxh3(data, seed):
        return XXHASH.XXH3_64bits_withSeed(data, len(data), seed % 2**64)

    if isinstance(value, str):
        return xxh3(value.encode(), seed + 2)
    if value is None or isinstance(value, bool):
        return xxh3(bytes(8), seed + {True: 5, False: 6, None: 7}[value])
    if isinstance(value, (int, float)):
        return xxh3(struct.pack("d", value + 0.0), seed + 4)
    if isinstance(value, dict):
        kind, children = 0, [(key.encode(), child) for key, child in value.items()]
    else:
        kind, children = 1, [(struct.pack("Q", index), child) for index, child in enumerate(value)]
    return (xxh3(bytes(8), seed + kind) + sum(json_checksum(child, xxh3(key, seed)) for key, child in children)) % 2**64


def reseal(checkpoint, **changes):
    """Computes the checksums of a checkpoint again after a test has edited it. `changes` go into its training state."""
    path = checkpoint / "training_state.json"
    state = json.loads(path.read_text()) | changes
    for name in state["files"]:
        data = (checkpoint / name).read_bytes()
        checksum = json_checksum(json.loads(data)) if name.endswith(".json") else XXHASH.XXH3_64bits(data, len(data))
        state["files"][name], state["checksums"][name] = len(data), f"{checksum:016x}"
    del state["checksum"]
    path.write_text(json.dumps(state | {"checksum": f"{json_checksum(state):016x}"}))
