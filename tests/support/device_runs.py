"""Short runs that between them take each of the device's paths, and the ways to compare two of them."""

import json
from itertools import product

import numpy as np

from support.cuda_target import EMULATED
from support.results import update_metrics, weight_errors
from support.small_run import CONFIG, folder_bytes, metrics

# name: (changes to the small model, changes to its options)
SHAPES = {
    "odd": ({}, {"layout": "pad"}),  # no width is aligned, and the heads are too small for tensor cores
    "tiled": (
        {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True},
        {"layout": "pack", "max_length": 80, "total_batch_size": 5, "batch_size": 2},
    ),
    # cuBLAS splits its sums, and blocks run side by side, only at such sizes. The emulator would take hours.
    "large": (
        {
            "vocab_size": 32100,
            "hidden_size": 512,
            "intermediate_size": 1365,
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
            "initializer_range": 0.03,
        },
        {"layout": "stream", "max_length": 256, "total_batch_size": 23, "batch_size": 16, "lr": 3e-4, "threads": None},
    ),
}
DTYPES = ["float32", "bfloat16", "float16"]
CASES = list(product([name for name in SHAPES if name != "large" or not EMULATED], DTYPES))
UPDATES = 6

# Between runs that differ only in their roundings. The gradient norm's is relative, and a weight tensor's is relative
# to the distance that it moved.
TOLERANCES = {
    "float32": {"loss": 2e-5, "gradient norm": 1e-3, "weights": 1e-2},
    "bfloat16": {"loss": 5e-3, "gradient norm": 1e-2, "weights": 0.1},
    "float16": {"loss": 2e-3, "gradient norm": 5e-3, "weights": 0.05},
}


def options_for(shape, dtype, folder):
    """For SmallRun.train."""
    model, options = SHAPES[shape]
    config = folder / f"{shape}.json"
    config.write_text(json.dumps(CONFIG | model))
    schedule = {"num_training_steps": UPDATES, "warmup_steps": 1}
    scale = 1024 if dtype == "float16" else None  # far from an overflow, on which two devices might disagree
    return {"model_config": config, "dtype": dtype, "loss_scale": scale, "device": "cuda", **schedule, **options}


def check_agreement(small, folder, found, expected):
    """`found` and `expected` are the options of the two runs."""
    small.train(folder / "found", **found)
    # The warm-up gives update 1 a rate of 0, so its checkpoint has the first weights.
    small.train(folder / "expected", **expected, stop_after=1, status=75)
    small.train(folder / "expected", **expected)

    lines = list(zip(update_metrics(folder / "found"), update_metrics(folder / "expected"), strict=True))
    assert all(a["tokens_seen"] == b["tokens_seen"] and not a.get("skipped_updates") for a, b in lines)
    errors = {
        "loss": [abs(a["loss"] - b["loss"]) for a, b in lines],
        "gradient norm": [abs(a["gradnorm"] / b["gradnorm"] - 1) for a, b in lines],
        "weights": list(weight_errors(folder / "found", folder / "expected", len(lines)).values()),
    }
    for name, tolerance in TOLERANCES[found["dtype"]].items():
        largest = np.max(errors[name])  # unlike Python's max, this keeps a NaN
        print(f"{name}: off by {largest:.2g}, where {tolerance:.2g} is allowed")
        assert largest <= tolerance, name


def check_resume(small, folder, options, stop=3):
    options = {**options, "val_data_path": small.validation, "eval_max_tokens": 200, "eval_every": 4}
    small.train(folder / "straight", **options)
    small.train(folder / "broken", **options, stop_after=stop, status=75)
    assert "resuming from" in small.train(folder / "broken", **options).stderr
    assert metrics(folder / "broken") == metrics(folder / "straight")
    last = f"model_{options['num_training_steps']}"
    straight, broken = (folder_bytes(folder / name / last) for name in ("straight", "broken"))
    assert straight and straight.keys() == broken.keys()
    assert [name for name in straight if straight[name] != broken[name]] == []
