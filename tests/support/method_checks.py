"""Checks of a method that hold on any device."""

import numpy as np

from support.methods import LAST_EVENT, METHODS, UPDATES, options_of
from support.programs import run
from support.results import checkpoint_state, checkpoint_weights, update_metrics
from support.tokenizing import json_lines

# An update of this document alone has no target, or one.
DEGENERATE = {"zero": "", "rank_one": "a"}


def check_finite(save_dir, step):
    state = checkpoint_state(save_dir, step)
    arrays = checkpoint_weights(save_dir, step) | {(p, key): state[p][key] for p in state for key in state[p]}
    assert [name for name, array in arrays.items() if not np.isfinite(array).all()] == []


def check_orthonormal_bases(save_dir, step):
    """In GoLore's layers, the basis is the factor that has no state."""
    state = checkpoint_state(save_dir, step)
    bases = [array for arrays in state.values() for key, array in arrays.items() if key.endswith("basis")]
    bases += [array for p, array in checkpoint_weights(save_dir, step).items() if ".lora_" in p and p not in state]
    assert len(bases) >= 7
    for basis in bases:
        gram = basis.T @ basis if basis.shape[0] > basis.shape[1] else basis @ basis.T
        assert np.abs(gram - np.eye(len(gram))).max() <= 1e-5


def check_degenerate_gradients(small, folder, name, kind, **launch):
    """They last through every event, and ordinary ones follow."""
    last, save_dir = LAST_EVENT, folder / "run"
    (folder / "text.jsonl").write_bytes(json_lines([DEGENERATE[kind]] * last + ["the rank waits"] * (UPDATES - last)))
    run("lm-tokenize", "--tokenizer", "bytes", "--output", folder, folder / "text.jsonl")
    options = options_of(name, folder, data_path=folder / "text.bin", shuffle="false", total_batch_size=1)
    options |= {"rand_ratio": 1} if "rand_ratio" in options else {}
    small.train(save_dir, **options, save_every=last, **launch)

    zero = [line["update_step"] for line in update_metrics(save_dir) if line["gradnorm"] == 0]
    assert zero == list(range(1, last + 1) if kind == "zero" else [])
    for step in (last, UPDATES):
        check_finite(save_dir, step)
    if "update_proj_gap" in METHODS[name] and options["optimizer"] != "apollo_adamw":
        check_orthonormal_bases(save_dir, last)
