"""With bf16 weights, gradients and state, no method takes more memory for those than its authors' script does.

The formulas give the bytes of each script, which keeps all in bf16 unless a formula says otherwise. The model is
llama_7b with a vocabulary of 32,000, so that no width is padded. Both sides count the memory in which a
gradient is computed before it is accumulated."""

import json
from math import ceil

import pytest
from support.methods import registered
from support.programs import ROOT, is_sanitized, run
from support.results import update_metrics
from support.samples import bare_sample

SANITIZED = is_sanitized()
BF16 = ["--dtype=bfloat16", "--master_weights=false", "--state_dtype=bfloat16", "--grad_dtype=bfloat16"]
D, F, V, LAYERS = 4096, 11008, 32000, 32
R, SPARSE, BLOCK, SOAP_SIDE = 1024, 0.03, 2048, 10_000
SCALAR = 512  # PyTorch's allocator gives no tensor less.

TARGETS = ([(D, D)] * 4 + [(F, D)] * 2 + [(D, F)]) * LAYERS
OTHERS = [(V, D)] * 2 + [(1, D)] * (2 * LAYERS + 1)
ALL = TARGETS + OTHERS
PROJECTED = [(max(m, n), R) for m, n in TARGETS]
BASES = [(min(m, n), R) for m, n in TARGETS]
FACTORS = [shape for m, n in TARGETS for shape in ((m, R), (R, n))]
SPARSE_VALUES = [(1, int(SPARSE * m * n)) for m, n in TARGETS]
VECTORS = [(m, n) for m, n in OTHERS if m == 1]


def bf16(shapes):
    return sum(2 * m * n for m, n in shapes)


def factored(shapes):
    """Adafactor and CAME compute in fp32."""
    return sum(4 * (n if m == 1 else m + n) for m, n in shapes)


def eight_bit(shapes):
    return sum(2 * m * n + 2 * max(SCALAR, 4 * ceil(m * n / BLOCK)) for m, n in shapes)


def trained(shapes, state):
    """Under gradient accumulation, autograd has one more tensor, which it is about to add to the kept gradient."""
    return 2 * bf16(shapes) + bf16([(V, D)]) + state


def per_layer(state):
    """A tensor's gradient is freed after its step, so the peak has the largest."""
    return bf16(ALL) + bf16([(V, D)]) + state


def adam(shapes):
    return trained(shapes, 2 * bf16(shapes))


def spam(density):
    """A mask has a byte for each entry of its target."""
    return trained(ALL, 2 * density * bf16(TARGETS) + bf16(TARGETS) // 2 + 2 * bf16(OTHERS))


GALORE = 2 * bf16(PROJECTED + OTHERS) + bf16(BASES)
GALORE_8BIT = eight_bit(PROJECTED + OTHERS) + bf16(BASES)
LIMITED = trained(ALL, GALORE + SCALAR * len(TARGETS))
MUON = bf16(TARGETS) + 2 * bf16(OTHERS)
SOAP_PAIRS = sum(2 * 4 * side**2 for shape in ALL if shape[0] > 1 for side in shape if side <= SOAP_SIDE)  # fp32
MINI_ROWS = sum(2 * m for m, _ in TARGETS if m != D) + LAYERS * (3 * 2 * D + 2 * SCALAR) + 2 * 2 * V
SLTRAIN = adam(FACTORS + SPARSE_VALUES + OTHERS) + 4 * bf16(SPARSE_VALUES)  # The indices are int64.

AUTHORS = {
    **dict.fromkeys(["adam", "adamw", "cautious_adamw", "schedule_free_adamw", "full-rank"], adam(ALL)),
    **dict.fromkeys(["sgd", "lion"], trained(ALL, bf16(ALL))),
    "adafactor": trained(ALL, factored(ALL)),
    "came": trained(ALL, bf16(ALL) + 2 * factored(ALL)),
    "ademamix": trained(ALL, 3 * bf16(ALL)),
    "mars": trained(ALL, 3 * bf16(ALL) - bf16(VECTORS)),
    "adam8bit": trained(ALL, eight_bit(ALL)),
    "adam8bit_per_layer": per_layer(eight_bit(ALL)),
    "adam_mini": trained(ALL, bf16(ALL) + MINI_ROWS + SCALAR * len(VECTORS)),
    "scale": trained(ALL, bf16([(V, D)]) + 2 * bf16(VECTORS)),
    "muon": trained(ALL, MUON),
    "normuon": trained(ALL, MUON + sum(2 * m for m, _ in TARGETS)),
    "soap": adam(ALL) + SOAP_PAIRS,
    **dict.fromkeys(["galore_adamw", "golore_adamw", "galore"], trained(ALL, GALORE)),
    "ldadam": trained(ALL, GALORE),  # The error lies in the gradient's buffer.
    **dict.fromkeys(["galore_adamw8bit", "golore_adamw8bit"], trained(ALL, GALORE_8BIT)),
    "galore_adamw8bit_per_layer": per_layer(GALORE_8BIT),
    "galore_adafactor": trained(ALL, factored(PROJECTED + OTHERS) + bf16(BASES)),
    "golore_sgd": trained(ALL, bf16(PROJECTED + OTHERS + BASES)),
    **dict.fromkeys(["fira_adamw", "fira", "apollo_adamw", "apollo"], LIMITED),
    "spam_adamw": spam(1),
    "stable_spam_adamw": adam(ALL) + 3 * SCALAR * len(ALL),
    **dict.fromkeys(["loro_optimizer", "low-rank", "cola"], adam(FACTORS + OTHERS)),
    **dict.fromkeys(["lora", "relora", "restart_lora"], adam(FACTORS + OTHERS) + bf16(TARGETS)),
    **dict.fromkeys(["sltrain", "restart_sltrain"], SLTRAIN),
    "golore": adam(PROJECTED + OTHERS) + bf16(BASES) + 2 * bf16(TARGETS),  # W has a gradient at a refresh.
}
OPTIONS = {
    "sgd": ["--beta1=0.9"],
    "loro_optimizer": ["--peft_model=low-rank", "--loro_period=500"],
    "relora": ["--relora=500"],
    "golore": ["--optimizer=golore_adamw"],
    "sltrain": [f"--sp_ratio={SPARSE}"],
    "restart_sltrain": [f"--sp_ratio={SPARSE}", "--restart_every=500"],
    "restart_lora": ["--restart_every=500"],
    **{name: [f"--optimizer={name}_adamw"] for name in ("galore", "fira", "apollo")},
}
PER_LAYER = "a whole block's gradient exists at once, where PyTorch has one tensor's"
EXCEEDING = {
    "ldadam": "the error is a state of its own, since clipping, the norm and a skipped step need the gradient alone",
    "adam8bit_per_layer": PER_LAYER,
    "galore_adamw8bit_per_layer": PER_LAYER,
}


def planned(size, *options):
    words = [f"--model_config={ROOT}/configs/llama_{size}.json", *BF16, *options]
    return json.loads(run("lm-train", "--plan", "--json", *words).stdout)["memory"]


def kept(memory):
    return memory["weights"] + memory["gradients"] + memory["optimizer"]


def cases():
    for kind in ("optimizer", "peft_model"):
        for name in registered(kind):
            marks = [pytest.mark.xfail(strict=True, reason=EXCEEDING[name])] if name in EXCEEDING else []
            yield pytest.param(kind, name, marks=marks, id=name)


def kept_at_7b(*options):
    return kept(planned("7b", "--device=cuda", f"--vocab_size={V}", f"--rank={R}", *options))


@pytest.mark.parametrize(("kind", "name"), list(cases()))
def test_a_method_takes_no_more_than_its_authors_script(kind, name):
    assert name in AUTHORS, f"add the bytes that the authors' script of {name} keeps to AUTHORS, in {__file__}"
    assert 0.85 * AUTHORS[name] < kept_at_7b(f"--{kind}={name}", *OPTIONS.get(name, [])) <= AUTHORS[name]


@pytest.mark.parametrize("density", [0.01, 0.5, 0.99])
def test_sparse_spam_takes_no_more_than_its_authors_script(density):
    assert kept_at_7b("--optimizer=spam_adamw", f"--density={density}") <= spam(density)


def test_ldadam_with_per_layer_updates_takes_no_more_than_its_authors_script():
    assert kept_at_7b("--optimizer=ldadam", "--per_layer") <= AUTHORS["ldadam"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_galore_at_1b_takes_under_6_gigabytes(device):
    memory = planned("1b", f"--device={device}", "--optimizer=galore_adamw", "--rank=512", "--project_early")
    assert 5.6e9 < kept(memory) < 6e9 and memory["buffers"] == 0


@pytest.mark.skipif(SANITIZED, reason="the sanitizers take memory of their own")
def test_a_run_has_the_saving_that_is_planned(tmp_path):
    """The step has a refresh and two micro-batches."""
    bare_sample(tmp_path / "tokens.bin", range(256))
    words = ["--device=cpu", "--threads=1", "--optimizer=galore_adamw", "--rank=8", "--svd_method=randomized"]
    words += ["--vocab_size=256", "--max_length=16", "--total_batch_size=2", "--batch_size=1", "--warmup_steps=0"]
    words += ["--num_training_steps=1", f"--data_path={tmp_path}/tokens.bin"]
    plans, peaks = [], []
    for early in ("false", "true"):
        options = [*words, f"--project_early={early}", f"--save_dir={tmp_path}/{early}"]
        plans.append(planned("60m", *options)["total"])
        run("lm-train", f"--model_config={ROOT}/configs/llama_60m.json", *BF16, *options)
        peaks.append(update_metrics(tmp_path / early)[0]["max_memory"])
    print(f"planned {plans}, measured {peaks}")
    assert plans[0] - plans[1] > 40e6
    assert peaks[0] - peaks[1] == pytest.approx(plans[0] - plans[1], rel=0.1)
