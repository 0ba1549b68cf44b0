"""Reads what --log_tensors_every, --log_spectra_every and --save_gradients_every write."""

import json

from safetensors.numpy import load_file

INSPECTED = {"log_tensors_every": 1, "log_spectra_every": 1, "save_gradients_every": 1}


def tensor_lines(save_dir):
    """The lines of tensors.jsonl by step and then by tensor, checked to be in order and to come once each."""
    lines = [json.loads(line) for line in (save_dir / "tensors.jsonl").read_text().splitlines()]
    assert [line["update_step"] for line in lines] == sorted(line["update_step"] for line in lines)
    steps = {}
    for line in lines:
        step, name = steps.setdefault(line.pop("update_step"), {}), line.pop("tensor")
        assert name not in step
        step[name] = line
    return steps


def saved_gradients(save_dir, step):
    return load_file(save_dir / "gradients" / f"step_{step}.safetensors")
