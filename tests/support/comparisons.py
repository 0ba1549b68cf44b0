"""The ways to compare two finished runs."""

import numpy as np

from support.results import checkpoint_arrays, update_metrics, weight_errors
from support.small_run import metrics

# Between runs that differ only in their roundings. In fp32, the loss and the gradient norm have the recorded runs'
# tightest tolerance. The norm's is relative, a weight tensor's is relative to the distance that it moved, and a state
# tensor's to its norm.
TOLERANCES = {
    "float32": {"loss": 2e-5, "gradient norm": 1e-3, "weights": 1e-2, "state": 1e-2},
    "bfloat16": {"loss": 5e-3, "gradient norm": 1e-2, "weights": 0.1, "state": 0.1},
    "float16": {"loss": 2e-3, "gradient norm": 5e-3, "weights": 0.05, "state": 0.05},
}
ROUNDED = ("loss", "eval_loss", "eval_perplexity", "legacy_perplexity", "gradnorm", "projected_gradnorm")


def check_errors(errors, kind, dtype):
    """`errors` are by name. NaN fails."""
    tolerance = TOLERANCES[dtype][kind]
    print(f"{kind}: off by {np.max(list(errors.values())):.2g}, where {tolerance:.2g} is allowed")
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}, kind


def counts(save_dir):
    return [{key: line[key] for key in line if key not in ROUNDED} for line in metrics(save_dir)]


def check_losses(found, expected, dtype):
    assert counts(found) == counts(expected)
    lines = list(zip(metrics(found), metrics(expected), strict=True))
    losses = {(a["update_step"], key): abs(a[key] - b[key]) for a, b in lines for key in b if key.endswith("loss")}
    check_errors(losses, "loss", dtype)


def check_follows(found, expected, dtype):
    """`expected` has a checkpoint of update 1. The warm-up gives that a rate of 0, so it has the first weights."""
    check_losses(found, expected, dtype)
    lines = list(zip(update_metrics(found), update_metrics(expected), strict=True))
    assert not any(a.get("skipped_updates") for a, _ in lines)
    whole = [(a, b) for a, b in lines if "projected_gradnorm" not in a]
    check_errors({a["update_step"]: abs(a["gradnorm"] / b["gradnorm"] - 1) for a, b in whole}, "gradient norm", dtype)
    check_errors(weight_errors(found, expected, len(lines)), "weights", dtype)


def last_arrays(found, expected, kind):
    ours, theirs = (checkpoint_arrays(run, len(update_metrics(expected)), kind) for run in (found, expected))
    assert {name: (a.dtype, a.shape) for name, a in ours.items()} == {n: (a.dtype, a.shape) for n, a in theirs.items()}
    return [(name, ours[name], theirs[name]) for name in theirs]


def state_error(ours, theirs):
    if np.array_equal(ours, theirs):
        return 0
    if theirs.dtype.kind != "f" and theirs.dtype.itemsize > 1:  # a counter or indices, not 8-bit codes
        return np.inf
    ours, theirs = ours.astype(float), theirs.astype(float)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def check_follows_with_state(found, expected, dtype):
    check_follows(found, expected, dtype)
    arrays = last_arrays(found, expected, "optimizer")
    check_errors({name: state_error(ours, theirs) for name, ours, theirs in arrays}, "state", dtype)


def check_same_values(found, expected):
    """Every loss, weight and value of the state is equal. The gradient norm's sum may have another order."""
    assert counts(found) == counts(expected)
    for a, b in zip(metrics(found), metrics(expected), strict=True):
        assert a.keys() == b.keys()
        assert all(abs(a[key] - b[key]) <= (1e-12 * b[key] if "norm" in key else 0) for key in ROUNDED if key in b), a
    for kind in ("weights", "optimizer"):
        assert [name for name, a, b in last_arrays(found, expected, kind) if not np.array_equal(a, b)] == []


def check_same_bits(found, expected):
    """Stricter still: the norms are equal too, and the signs of zeros."""
    assert metrics(found) == metrics(expected)
    for kind in ("weights", "optimizer"):
        assert [name for name, a, b in last_arrays(found, expected, kind) if a.tobytes() != b.tobytes()] == []
