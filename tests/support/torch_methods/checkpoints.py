"""Puts a checkpoint of lm-train into the trainer's terms."""

import numpy as np
import torch

from support.results import checkpoint_state, checkpoint_weights


def spread_over_mask(state, shape):
    """SPAM stores moments for the places of `mask_index` only, and fills that up with -1."""
    places = state.pop("mask_index").ravel()
    used = places >= 0
    for key, values in (("exp_avg", state["exp_avg"]), ("exp_avg_sq", state["exp_avg_sq"]), ("mask", used)):
        state[key] = np.zeros(shape, values.dtype)
        state[key].flat[places[used]] = values.ravel()[used]


def tensor_of(array):
    tensor = torch.tensor(array)
    return tensor.double() if tensor.is_floating_point() else tensor


def read_weights(save_dir, step):
    return {name: tensor_of(array) for name, array in checkpoint_weights(save_dir, step).items()}


def read_state(save_dir, step, weights):
    states = {}
    for name, state in checkpoint_state(save_dir, step).items():
        count = state.pop("step").item()
        state |= {key: state[key].ravel() for key in state if key.endswith(("_scales", "_row", "_col", "_mean"))}
        if "mask_index" in state:
            spread_over_mask(state, weights[name].shape)
        states[name] = {key: tensor_of(array) for key, array in state.items()} | {"step": count}
    return states
