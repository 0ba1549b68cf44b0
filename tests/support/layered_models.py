"""The small model in each form of layer, with random tensors, as a Hugging Face folder."""

import json
import math

import numpy as np
from safetensors.numpy import save_file

from support.small_run import CONFIG

# As config.json states them. GoLore's rank is cut in k and v.
LAYERS = {
    "dense": None,
    "low-rank": {"form": "low-rank", "rank": 6, "scale": 1.5},
    "lora": {"form": "lora", "rank": 6, "scale": 1.5},
    "sltrain": {"form": "sltrain", "rank": 6, "scale": 1.5, "sp_ratio": 0.13},
    "golore": {"form": "golore", "rank": 23, "scale": -1},
    "low-rank-tanh": {"form": "low-rank", "rank": 17, "train_scaling": True},
    "lora-tanh": {"form": "lora", "rank": 1, "train_scaling": True},
    "sltrain-tanh": {"form": "sltrain", "rank": 6, "train_scaling": True, "sp_ratio": 0.13},
}

HIDDEN, INNER = CONFIG["hidden_size"], CONFIG["intermediate_size"]
KEYS = HIDDEN // CONFIG["num_attention_heads"] * CONFIG["num_key_value_heads"]
BLOCKS = [f"model.layers.{layer}" for layer in range(CONFIG["num_hidden_layers"])]
SHAPES_IN_BLOCK = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
PROJECTIONS = {f"{block}.{name}": shape for block in BLOCKS for name, shape in SHAPES_IN_BLOCK.items()}


def random_matrix(draw, rows, columns):
    return draw.normal(0, columns**-0.5, (rows, columns)).astype(np.float32)


def random_parts(draw, layers, outputs, inputs):
    form = layers["form"] if layers else "dense"
    parts = {}
    if form not in ("low-rank", "sltrain"):
        parts["weight"] = random_matrix(draw, outputs, inputs)
    if form == "dense":
        return parts
    rank = min(layers["rank"], outputs, inputs) if form == "golore" else layers["rank"]
    parts |= {"lora_A": random_matrix(draw, rank, inputs), "lora_B": random_matrix(draw, outputs, rank)}
    if form == "sltrain":
        count = math.floor(layers["sp_ratio"] * (outputs * inputs))
        parts["sparse_index"] = np.sort(draw.choice(outputs * inputs, count, replace=False))
        parts["sparse_value"] = draw.normal(0, 0.2, count).astype(np.float32)
    if layers.get("train_scaling"):
        parts["scaling"] = draw.uniform(0.4, 1.4, 1).astype(np.float32)
    return parts


def random_tensors(layers):
    """No factor is 0 and no gain is 1, as those would hide a slip."""
    draw = np.random.default_rng(0)
    norms = [f"{block}.{name}" for block in BLOCKS for name in ("input_layernorm", "post_attention_layernorm")]
    tensors = {f"{name}.weight": draw.uniform(0.5, 1.5, HIDDEN).astype(np.float32) for name in [*norms, "model.norm"]}
    for name in ("model.embed_tokens", "lm_head"):
        tensors[f"{name}.weight"] = random_matrix(draw, CONFIG["vocab_size"], HIDDEN)
    for name, shape in PROJECTIONS.items():
        tensors |= {f"{name}.{part}": value for part, value in random_parts(draw, layers, *shape).items()}
    return tensors


def save_model(folder, tensors, layers=None, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | config | {"lmsuite_layers": layers}))
    save_file(tensors, folder / "model.safetensors")
    return folder


def merged(tensors, layers):
    """The dense model's tensors, in fp64."""
    dense = {name: value.astype(np.float64) for name, value in tensors.items()}
    for name, shape in PROJECTIONS.items():
        weight = dense.setdefault(f"{name}.weight", np.zeros(shape))
        if layers:
            scale = np.tanh(dense.pop(f"{name}.scaling")) if layers.get("train_scaling") else layers["scale"]
            weight += scale * dense.pop(f"{name}.lora_B") @ dense.pop(f"{name}.lora_A")
        if f"{name}.sparse_value" in dense:
            weight.flat[dense.pop(f"{name}.sparse_index").astype(int)] += dense.pop(f"{name}.sparse_value")
    return dense


def layer_options(layers):
    """For SmallRun.train."""
    if not layers:
        return {}
    if layers["form"] == "golore":
        return {"peft_model": "golore", "rank": layers["rank"], "optimizer": "golore_adamw"}
    scale = {"train_scaling": "true"} if "scale" not in layers else {"lora_alpha": layers["scale"] * layers["rank"]}
    return {"peft_model": layers["form"], "rank": layers["rank"], "sp_ratio": layers.get("sp_ratio"), **scale}
