"""Short runs that between them take each of the device's paths."""

import json
from itertools import product

from support.comparisons import check_follows
from support.cuda_target import EMULATED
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

    check_follows(folder / "found", folder / "expected", found["dtype"])


def check_resume(small, folder, options, stop=3):
    options = {**options, "val_data_path": small.validation, "eval_max_tokens": 200, "eval_every": 4}
    small.train(folder / "straight", **options | {"save_every": stop})
    small.train(folder / "broken", **options, stop_after=stop, status=75)
    in_background, blocking = (folder_bytes(folder / name / f"model_{stop}") for name in ("straight", "broken"))
    assert in_background == blocking
    assert "resuming from" in small.train(folder / "broken", **options).stderr
    assert metrics(folder / "broken") == metrics(folder / "straight")
    last = f"model_{options['num_training_steps']}"
    straight, broken = (folder_bytes(folder / name / last) for name in ("straight", "broken"))
    assert straight and straight.keys() == broken.keys()
    assert [name for name in straight if straight[name] != broken[name]] == []
