"""Each method and each reduced precision learns real text about as well as its plain form.

A run is llama_9m on C4 with T5's 32,100 tokens, 300 steps of 4 x 128. Most rows of the embedding and the head then get
no gradient, or a tiny one, in most steps, which is what narrow state gets wrong and small random data never shows.

The recipes have 4 tokens in a step for each entry of the vocabulary. Methods whose step on the embedding grows when few
of its rows have a gradient are judged at that density, with the demo's model, 1,024 tokens and steps of 32 x 128.

A reduced precision must end within 3% of its fp32 form's perplexity, with no tensor's largest weight over twice as
large. Every method must end within 1.1 times AdamW's perplexity, or 1.6 times for SGD and factored layers, with its
largest weights within 6 times AdamW's. Lion misses the bound on perplexity.
"""

import functools
import json
import math

import numpy as np
import pytest
from support.programs import ROOT, run
from support.results import checkpoint_weights, update_metrics
from support.small_run import metrics

STEPS = 300
COMMON = {"model_config": ROOT / "configs/llama_9m.json", "layout": "pad", "max_length": 128, "total_batch_size": 4}
COMMON |= {"num_training_steps": STEPS, "warmup_steps": 30, "lr": 3e-3, "eval_max_tokens": 20000, "threads": 1}

PROJECTION = {"lr": 1e-2, "rank": 32, "galore_scale": 0.25}
GOLORE = PROJECTION | {"rand_ratio": 0.5}
FACTORS = {"rank": 32, "lora_alpha": 8}  # The recipes at 60M scale B A by a quarter too.
RESTARTS = FACTORS | {"restart_every": 100}
BF16_STORAGE = {"dtype": "bfloat16", "master_weights": "false", "state_dtype": "bfloat16"}

OPTIMIZERS = {
    "adamw": {},
    "adam": {},
    "sgd": {"lr": 0.3, "beta1": 0.9, "grad_clipping": 1},
    "adafactor": {},
    "lion": {"lr": 6e-4},
    "cautious_adamw": {},
    "ademamix": {"lr": 2e-3},
    "schedule_free_adamw": {},
    "came": {"lr": 1.5e-4},
    "adam_mini": {"lr": 1e-3},
    "mars": {},
    "scale": {},
    "muon": {},
    "soap": {},
    "normuon": {},
    "galore_adamw": PROJECTION,
    "galore_adafactor": PROJECTION,
    "fira_adamw": PROJECTION,
    "apollo_adamw": {"rank": 32},
    "ldadam": {"rank": 32},
    "spam_adamw": {"update_gap": 100, "warmup_epoch": 15},
    "stable_spam_adamw": {"update_gap": 100},
    "golore_adamw": GOLORE,
    "golore_sgd": GOLORE | {"lr": 1, "galore_scale": 1, "grad_clipping": 1},
    "loro_optimizer": {"peft_model": "low-rank", "rank": 32, "loro_period": 100},
}
LAYERS = {
    "low-rank": FACTORS,
    "lora": FACTORS,
    "relora": FACTORS | {"relora": 100},
    "restart_lora": RESTARTS,
    "sltrain": FACTORS,
    "restart_sltrain": RESTARTS,
    "golore": {"optimizer": "golore_adamw", "rank": 32, "rand_ratio": 0.5},
    "cola": {"rank": 32},
}
METHODS = {name: {"optimizer": name} | options for name, options in OPTIMIZERS.items()}
METHODS |= {name: {"peft_model": name} | options for name, options in LAYERS.items()}
# In so few steps, these learn little more than the tokens' frequencies.
SLOW_STARTERS = {"sgd", "golore_sgd", *LAYERS} - {"golore"}

DENSE = {"model_config": ROOT / "scripts/demo-model.json", "total_batch_size": 32}
# Cautious AdamW and SCALE divide by a mean over the vocabulary. SOAP and CAME divide a rare token's momentum by a
# second moment that is not its own. Each name has its options at the recipes' density.
NEED_DENSE_GRADIENTS = {
    "cautious_adamw": {},
    "scale": {},
    "soap": {"lr": 1e-2, "adam_beta1": 0.9},
    "came": {"lr": 3e-4},
}

# Each is a method's name, and what makes it narrow.
NARROW = {
    "adam8bit": ("adamw", {"optimizer": "adam8bit"}),
    "galore_adamw8bit": ("galore_adamw", {"optimizer": "galore_adamw8bit"}),
    "golore_adamw8bit": ("golore_adamw", {"optimizer": "golore_adamw8bit"}),
    "bf16": ("adamw", {"dtype": "bfloat16"}),
    "fp16": ("adamw", {"dtype": "float16"}),
    "bf16_gradients": ("adamw", {"grad_dtype": "bfloat16", "batch_size": 1}),
    "bf16_reduction": ("adamw", {"reduce_dtype": "bfloat16", "ranks": 2}),
    "bf16_storage": ("adamw", BF16_STORAGE),
    "galore_bf16_storage": ("galore_adamw", BF16_STORAGE),
    "galore_8bit_bf16_storage": ("galore_adamw", BF16_STORAGE | {"optimizer": "galore_adamw8bit"}),
    "schedule_free_bf16_storage": ("schedule_free_adamw", BF16_STORAGE),
    "muon_bf16_storage": ("muon", BF16_STORAGE),
    "soap_bf16_storage": ("soap", BF16_STORAGE),
    "adafactor_bf16_storage": ("adafactor", BF16_STORAGE),
}


def tokenized(folder, tokenizer, shared):
    run("lm-tokenize", "--tokenizer", tokenizer, "--output", folder, *shared.glob("data/c4/*.gz"))
    return {"data_path": next(folder.glob("*train*.bin")), "val_data_path": next(folder.glob("*validation*.bin"))}


@pytest.fixture(scope="module")
def result(shared, tmp_path_factory):
    """Gives a run's perplexity, and the largest magnitude in each of its weights. Every run's loss must fall."""
    folder = tmp_path_factory.mktemp("c4")
    run("lm-tokenize", "train", "--vocab_size", 1024, "--output", folder / "bpe", *shared.glob("data/c4/*train*.gz"))
    sparse_data = tokenized(folder / "sparse", shared / "tokenizers/t5", shared)
    dense_data = tokenized(folder / "dense", folder / "bpe", shared)

    @functools.cache
    def trained(method, narrow=None, dense=False):
        save_dir = folder / ((narrow or method) + "_dense" * dense)
        options = COMMON | sparse_data | METHODS[method] | (NARROW[narrow][1] if narrow else {})
        if dense:
            options |= DENSE | dense_data | NEED_DENSE_GRADIENTS.get(method, {})
        ranks = options.pop("ranks", 1)
        run("lm-train", *(f"--{name}={value}" for name, value in options.items()), "--save_dir", save_dir, ranks=ranks)
        largest = {name: np.abs(weight).max() for name, weight in checkpoint_weights(save_dir, STEPS).items()}
        perplexity = math.exp(metrics(save_dir)[-1]["eval_loss"])
        print(f"{save_dir.name}: perplexity {perplexity:.1f}, largest weight {max(largest.values()):.2f}")
        losses = [line["loss"] for line in update_metrics(save_dir)]
        assert np.mean(losses[-50:]) < np.mean(losses[:50]) - 1
        return perplexity, largest

    return trained


def test_every_method_has_a_run():
    listed = run("lm-train", "--list_methods").stdout.splitlines()
    names = {json.loads(line)["name"].removesuffix("_per_layer") for line in listed}
    assert names - {"full-rank", "galore", "fira", "apollo"} <= METHODS.keys() | NARROW.keys()


@pytest.mark.parametrize("name", NARROW)
def test_reduced_precision_ends_within_3_percent_of_fp32(result, name):
    (perplexity, largest), (fp32_perplexity, fp32_largest) = result(NARROW[name][0], name), result(NARROW[name][0])
    assert perplexity <= 1.03 * fp32_perplexity
    assert [weight for weight in largest if not largest[weight] <= 2 * fp32_largest[weight]] == []


def beside_adamw(result, name):
    dense = name in NEED_DENSE_GRADIENTS
    return result(name, None, dense), result("adamw", None, dense)


OTHERS = [name for name in METHODS if name != "adamw"]
LION_FALLS_SHORT = pytest.mark.xfail(strict=True, reason="Lion ends 31% above AdamW; the published gap at 60M is 19%")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[LION_FALLS_SHORT] * (n == "lion")) for n in OTHERS])
def test_a_method_ends_near_full_rank_adamw(result, name):
    """The methods are other algorithms at untuned learning rates, so these bounds only find one that is broken."""
    (perplexity, _), (adamw_perplexity, _) = beside_adamw(result, name)
    assert perplexity <= (1.6 if name in SLOW_STARTERS else 1.1) * adamw_perplexity


@pytest.mark.parametrize("name", OTHERS)
def test_no_weight_runs_away(result, name):
    (_, largest), (_, adamw_largest) = beside_adamw(result, name)
    for weight in ("model.embed_tokens.weight", "lm_head.weight"):
        assert largest[weight] <= 6 * adamw_largest[weight], weight
    assert np.max(list(largest.values())) <= 6 * np.max(list(adamw_largest.values()))
