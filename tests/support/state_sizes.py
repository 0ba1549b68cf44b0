"""The bytes of optimizer state that each method's definition gives a tensor, without its counter."""

import math

from support.small_run import CONFIG

FLOAT = INDEX = 4


def moments(shape, o):
    """Of the rule that turns a gradient of this shape into a step."""
    count, optimizer = math.prod(shape), o["optimizer"]
    momentum = FLOAT * count if o.get("beta1") else 0
    if "8bit" in optimizer and count >= 4096:
        return 2 * (count + FLOAT * math.ceil(count / o.get("adam8bit_block_size", 2048)))
    if optimizer.endswith("adafactor"):
        return FLOAT * sum(shape) + momentum
    if optimizer == "came":
        return FLOAT * (count + (2 * sum(shape) if len(shape) == 2 else count))
    if optimizer in ("lion", "ademamix"):
        return FLOAT * count * (1 if optimizer == "lion" else 3)
    if optimizer == "soap" and len(shape) == 2:
        return 2 * FLOAT * (count + sum(side**2 for side in shape))
    if optimizer == "sgd":
        return momentum
    if optimizer == "golore_sgd":
        return 0 if o["peft_model"] == "golore" else FLOAT * count
    return 2 * FLOAT * count + (3 * FLOAT if optimizer == "stable_spam_adamw" else 0)


def projected(shape, o):
    (m, n), r = shape, min(o["rank"], *shape)
    if o.get("proj_type") == "full":
        inner, bases = (r, r), r * (m + n)
    else:
        inner, bases = (m, r) if m >= n else (r, n), r * min(m, n)
    limited = not o.get("disable_nl") if o["optimizer"] in ("fira_adamw", "apollo_adamw") else o.get("galore_use_nl")
    return moments(inner, o) + FLOAT * bases + (FLOAT if limited else 0)


def target(shape, o):
    count, optimizer = math.prod(shape), o["optimizer"]
    if optimizer == "muon":
        return FLOAT * count
    if optimizer == "normuon":
        return FLOAT * (count + shape[0])
    if optimizer == "ldadam":
        return FLOAT * (count + o["rank"] * (2 * max(shape) + min(shape)))
    if optimizer == "spam_adamw" and (density := o.get("density", 1)) < 1:
        capacity = min(count, math.ceil(density * count + 8 * math.sqrt(density * (1 - density) * count)))
        return (2 * FLOAT + INDEX) * capacity
    if optimizer.startswith(("galore", "fira", "apollo", "golore")) and o["peft_model"] != "golore":
        return projected(shape, o)
    return moments(shape, o)


def every_matrix(name, shape, o):
    """Adam-mini, MARS and SCALE have a rule for the embedding and the head too. Their layers are dense here."""
    count = math.prod(shape)
    if o["optimizer"] == "adam_mini":
        heads = {"q_proj": CONFIG["num_attention_heads"], "k_proj": CONFIG["num_key_value_heads"]}
        return FLOAT * (count + heads.get(name.split(".")[-2], count // shape[-1]))
    if len(shape) == 1:
        return moments(shape, o)
    return FLOAT * count * (3 if o["optimizer"] == "mars" else name == "lm_head.weight")


def state_bytes(weights, options):
    """By the name of each trained tensor."""
    o, sizes = {"optimizer": "adamw", "peft_model": "full-rank"} | options, {}
    for name, array in weights.items():
        module, part = name.rsplit(".", 1)
        frozen, targets = ["sparse_index"], ["weight"] if module.endswith("_proj") else []
        if f"{module}.lora_A" in weights:
            frozen, targets = ["sparse_index", "weight"], ["lora_A"] + ["lora_B"] * ("sltrain" not in o["peft_model"])
            if o["peft_model"] == "golore":
                m, n = weights[f"{module}.weight"].shape
                frozen.append("lora_A" if m >= n else "lora_B")
        if o["optimizer"] in ("adam_mini", "mars", "scale"):
            sizes[name] = every_matrix(name, array.shape, o)
        elif part not in frozen:
            sizes[name] = (target if part in targets else moments)(array.shape, o)
    return sizes
