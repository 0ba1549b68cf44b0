"""The options under which the tests run each name of `lm-train --list_methods`. Every period is 4, but SOAP's."""

import json

from support.programs import run
from support.small_run import CONFIG

UPDATES, LENGTH = 7, 24
SHORT = {"num_training_steps": UPDATES, "warmup_steps": 1, "max_length": LENGTH, "total_batch_size": 7}

PROJECTION = {"rank": 5, "update_proj_gap": 4}
GOLORE = PROJECTION | {"rand_ratio": 0.4}
FACTORS = {"rank": 5, "lora_alpha": 10}
RESTARTS = {"restart_every": 4, "recovery_steps": 2}
# The MLP's matrices have 4096 values even once projected, as 8-bit state needs. Where v and the next gradient are both
# tiny, the default eps lets that gradient's rounding decide the step.
EIGHT_BIT = {"model": {"intermediate_size": 275}, "adam_eps": 1e-5}

# Per-layer updates refuse clipping and accumulation.
ONE_PASS = {"grad_clipping": 0, "batch_size": None}
DROPOUT = {"dropout": 0.1, "attn_dropout": 0.1}

OPTIMIZERS = {
    "adam": {"weight_decay": 1e-3},
    "adamw": {},
    "sgd": {"beta1": 0.9, "lr": 0.1},
    "adafactor": {},
    "lion": {},
    # A gradient at rounding level can flip an entry of the mask, and runs that round differently then part. At the
    # default beta1, one does so in test_sharding.py.
    "cautious_adamw": {"adam_beta1": 0.8},
    "ademamix": {"ademamix_beta3": 0.99, "ademamix_beta3_warmup": 5, "ademamix_alpha_warmup": 5},
    "schedule_free_adamw": {},
    "came": {"lr": 1e-3},
    "adam8bit": EIGHT_BIT,
    "adam8bit_per_layer": ONE_PASS | EIGHT_BIT | {"adam8bit_block_size": 256},
    "adam_mini": {},
    "mars": {},
    "scale": {"lr_1d": 0.01},
    "muon": {"muon_lr": 0.01},
    # In a Gram matrix's null space the rotated gradient is only rounding, which the default eps would scale up.
    "soap": {"precondition_frequency": 3, "adam_eps": 1e-5, "lr": 5e-3},
    "normuon": {"muon_lr": 0.01},
    "galore_adamw": PROJECTION,
    "galore_adafactor": PROJECTION | {"beta1": 0.9},
    "galore_adamw8bit": PROJECTION | EIGHT_BIT | {"rank": 15},
    "galore_adamw8bit_per_layer": ONE_PASS | PROJECTION | EIGHT_BIT | {"rank": 15, "adam8bit_block_size": 256},
    "fira_adamw": PROJECTION | {"galore_scale": 0.25},
    "apollo_adamw": PROJECTION | {"scale_type": "channel"},
    "ldadam": {"rank": 5},
    "spam_adamw": {"update_gap": 4, "warmup_epoch": 1, "density": 0.4},
    "stable_spam_adamw": {"update_gap": 4},
    "golore_adamw": GOLORE,
    "golore_adamw8bit": GOLORE | EIGHT_BIT | {"rank": 15},
    "golore_sgd": GOLORE | {"lr": 0.3},
    "loro_optimizer": {"peft_model": "low-rank", "rank": 5, "loro_period": 4},
}
PEFT_MODELS = {
    "full-rank": {},
    "galore": {"optimizer": "galore_adamw", "proj_type": "full", "galore_use_nl": "true"} | PROJECTION,
    "fira": {"optimizer": "fira_adamw", "svd_method": "randomized", "disable_nl": "true"} | PROJECTION,
    "apollo": {"optimizer": "apollo_adamw", "apollo_scale": 8} | PROJECTION | {"rank": 1},
    "low-rank": FACTORS | RESTARTS,
    "lora": {"rank": 5, "train_scaling": "true", "lora_dropout": 0.1},
    "relora": FACTORS | {"relora": 4, "optimizer_random_pruning": 0.5, "lora_dropout": 0.1},
    "restart_lora": FACTORS | RESTARTS,
    "sltrain": FACTORS | {"sp_ratio": 0.05},
    "restart_sltrain": FACTORS | RESTARTS | {"sp_ratio": 0.05},
    "golore": {"optimizer": "golore_adamw"} | GOLORE,
    "cola": {"rank": 5},
}
METHODS = {name: {"optimizer": name} | options for name, options in OPTIMIZERS.items()}
METHODS |= {name: {"peft_model": name} | options for name, options in PEFT_MODELS.items()}
LAST_EVENT = 5
ALWAYS_PER_LAYER = [name for name in METHODS if name.endswith("_per_layer")]
LAYER_FORMS = ["full-rank", "low-rank", "lora", "relora", "sltrain", "golore", "cola"]
UNMERGEABLE = ["cola"]
SHARDINGS = ["none", "optimizer", "full"]
HYBRID = {"sharding": "hybrid", "shard_group_size": 2, "ranks": 4}
GRADIENT_TYPES = {"stored": {"grad_dtype": "bfloat16"}, "sent": {"reduce_dtype": "bfloat16"}}
GRADIENT_TYPES["both"] = GRADIENT_TYPES["stored"] | GRADIENT_TYPES["sent"]


def event_of(name):
    """A refresh or a merge falls on update 5; a restart, LORO's exact step or SPAM's reset on update 4."""
    keys = METHODS[name].keys()
    return (
        5
        if keys & {"update_proj_gap", "precondition_frequency", "relora"}
        else 4
        if keys & {"restart_every", "loro_period", "update_gap"}
        else None
    )


def deep_model(name):
    """Blocks take turns in two buffers, so the third is the first to reuse one. Every other method has a tied head."""
    return {"num_hidden_layers": 3, "tie_word_embeddings": list(METHODS).index(name) % 2 == 1}


def mixed_groups(name):
    """The second block is frozen and k is left out. The embedding is frozen or, where it can be, a target."""
    is_target = name != "loro_optimizer" and list(METHODS).index(name) % 3 != 1
    embedding = "embed_tokens " + ("target=true lr_scale=0.5" if is_target else "frozen=true")
    groups = [r"layers\.1\.|model\.norm|2.self_attn.v_proj frozen=true", "mlp lr_scale=2 weight_decay=0", embedding]
    return {"model": deep_model(name), "param_group": groups, "target_modules": "q_proj,v_proj,o_proj,mlp"}


def two_rows(name):
    """The least work, for the emulator. With fewer distinct tokens than the rank, rounding would choose the basis."""
    length = LENGTH if METHODS[name].get("rank", 0) > 5 else LENGTH // 2
    return {"layout": "stream", "max_length": length, "total_batch_size": 2, "num_training_steps": LAST_EVENT + 1}


def registered(kind):
    rows = map(json.loads, run("lm-train", "--list_methods").stdout.splitlines())
    return [row["name"] for row in rows if row["kind"] == kind and row["summary"]]


def add_unlisted_methods():
    """Adds each registered method that has no row above to METHODS, with its default options, and returns the names."""
    unlisted = {name: {"optimizer": name} for name in registered("optimizer") if name not in OPTIMIZERS}
    unlisted |= {name: {"peft_model": name} for name in registered("peft_model") if name not in PEFT_MODELS}
    METHODS.update({name: options | {"rank": 5} for name, options in unlisted.items()})
    return list(unlisted)


def options_of(name, folder, **changes):
    """For SmallRun.train. Under `model` come changes to the small model's config."""
    options = SHORT | METHODS[name] | changes
    model = METHODS[name].get("model", {}) | options.pop("model", {})
    path = folder / "model.json"
    path.write_text(json.dumps(CONFIG | {"num_hidden_layers": 1} | model))
    return {"model_config": path} | options
