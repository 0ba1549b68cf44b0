"""Every method agrees with its PyTorch version, given the same draws.

PyTorch repeats each update in fp64, from the checkpoint before it. So a difference cannot grow, not even where an 8-bit
code rounds the other way, and every tensor of the weights and the state can be held to a tight bound.

That covers what the recorded runs cannot: 8-bit state, random bases and masks, ReLoRA's merges and resets, warm starts,
GoLore's layers, projected factors, and ranks above a matrix's smaller side. The basis of a zero gradient and the signs
of refactorised pairs are free, and are not compared.
"""

import json
import math
from dataclasses import replace

import pytest
import torch
from support.methods import registered
from support.programs import FULL, run
from support.results import evaluate
from support.samples import bare_sample, read_tokens
from support.small_run import metrics
from support.torch_llama import in_float64, load_llama, mean_loss
from support.torch_methods import eight_bit
from support.torch_methods.bases import SIDES
from support.torch_methods.checkpoints import read_state, read_weights
from support.torch_methods.parts import Options
from support.torch_methods.trainer import Trainer, stream_batch
from transformers import LlamaConfig, LlamaForCausalLM

LOSS_TOLERANCE = 5e-6
NORM_TOLERANCE = 1e-5  # of the gradient, relative
TENSOR_TOLERANCE = 1e-3  # relative to a state's norm, or to the distance that a weight moved
ROUNDING = 2.0**-22  # of a weight in fp32, relative
OTHER_CODES = 0.005  # the share of an 8-bit moment whose code may be no neighbour of the exact value

ROWS, LENGTH = 5, 32
SHAPE = {"vocab_size": 256, "num_hidden_layers": 1, "initializer_range": 0.1, "rms_norm_eps": 1e-6}
MODELS = {
    # Tall, wide and square matrices with no aligned side; k and v have 10 rows.
    "odd": {"hidden_size": 30, "intermediate_size": 53, "num_attention_heads": 3, "num_key_value_heads": 1},
    # q and o are just large enough for 8-bit state, and so are the MLP's matrices once projected to rank 15.
    "wide": {"hidden_size": 64, "intermediate_size": 275, "num_attention_heads": 4, "num_key_value_heads": 2},
}
MODELS["tied"] = MODELS["odd"] | {"num_hidden_layers": 2, "tie_word_embeddings": True}

# The warm-up gives update 1 a rate of 0, so its checkpoint has the first weights.
COMMON = {"num_training_steps": 8, "warmup_steps": 1, "lr": 0.01, "weight_decay": 0.1, "grad_clipping": 1.5, "seed": 7}


def case(optimizer, peft_model="full-rank", model="odd", **options):
    return model, COMMON | {"optimizer": optimizer, "peft_model": peft_model} | options


def projecting(optimizer, peft_model="full-rank", **options):
    return case(optimizer, peft_model, **{"rank": 5, "update_proj_gap": 3} | options)


def relora(optimizer="adamw", **options):
    return case(optimizer, "relora", **{"rank": 5, "lora_alpha": 8, "relora": 3} | options)


def restarting(optimizer, peft_model, **options):
    return case(optimizer, peft_model, **{"rank": 5, "lora_alpha": 8, "recovery_steps": 2} | options)


EIGHT_BIT = {"model": "wide", "num_training_steps": 5}
SOAP = {"precondition_frequency": 3, "adam_beta1": 0.9, "adam_beta2": 0.99, "adam_eps": 1e-5}
PROJECTED_FACTORS = {"opt_rank": 3, "update_proj_gap": 3}
BETAS = {"adam_beta1": 0.85, "adam_beta2": 0.98}
RAMPS = {"scheduler": "cosine_restarts", "num_training_steps": 12, "cycle_length": 4, "restart_warmup_steps": 2}

SAMPLED_CASES = {
    "adam8bit": case("adam8bit", **EIGHT_BIT),
    "galore_adamw8bit_256": projecting(
        "galore_adamw8bit", **EIGHT_BIT, rank=15, galore_scale=0.5, adam8bit_block_size=256
    ),
    "ademamix_without_momentum": case("ademamix", adam_beta1=0, ademamix_beta3=0.9, ademamix_beta3_warmup=5),
    "came_sltrain": case("came", "sltrain", rank=5, sp_ratio=0.1, train_scaling=True, came_eps=1e-2, lr=1e-3),
    "muon": case("muon", model="tied", muon_lr=0.03),
    "soap": case("soap", **SOAP, max_precond_dim=53),
    "adam_mini_low_rank": case("adam_mini", "low-rank", rank=5, lora_alpha=10),
    "ldadam": case("ldadam", rank=5, **BETAS),
    "galore_above_the_smaller_side": projecting("galore_adamw", rank=13, galore_use_nl=True),
    "fira_reverse": projecting("fira_adamw", proj_type="reverse_std", galore_scale=0.25),
    "apollo_channel": projecting("apollo_adamw", scale_type="channel"),
    "apollo_mini": projecting("apollo_adamw", rank=1, apollo_scale=32, scale_front=True),
    "spam_sparse": case("spam_adamw", density=0.3, update_gap=4, warmup_epoch=2),
    "golore_late": projecting("golore_adamw", rand_ratio=0.5),
    "golore_sgd": projecting("golore_sgd", rand_ratio=0.5, lr=0.2),
    "golore_layers": projecting("golore_adamw", "golore", rand_ratio=0.5),
    "relora_zeroing": relora(train_scaling=True, lora_alpha=None),
    "relora_random_pruning": relora(optimizer_random_pruning=0.7, cycle_length=4),
    "relora_magnitude_pruning": relora(optimizer_magnitude_pruning=0.8, adam_eps=1e-4),  # an M may outlive its V
    "relora_adjust_step": relora(**RAMPS, relora=4, adjust_step=1, relora_reset="all"),
    "low_rank_galore": case("galore_adamw", "low-rank", rank=7, lora_alpha=14, **PROJECTED_FACTORS),
    "sltrain_fira_restarts": restarting("fira_adamw", "sltrain", sp_ratio=0.1, restart_every=4, **PROJECTED_FACTORS),
    "restart_lora": restarting("adamw", "restart_lora", cycle_length=4),
    "loro": case("loro_optimizer", "low-rank", rank=5, loro_period=4),
}
OTHER_CASES = {
    "adam": case("adam", model="tied", adam_beta1=0.8, adam_beta2=0.95, adam_eps=1e-6),
    "lion": case("lion", model="tied", adam_beta1=0.8, adam_beta2=0.95, lr=1e-3),
    "cautious_adamw": case("cautious_adamw", adam_beta1=0.8),
    "ademamix": case("ademamix", model="tied", ademamix_beta3=0.9, ademamix_alpha=5, ademamix_alpha_warmup=4),
    "came": case("came", model="tied", adam_beta1=0.8, came_beta3=0.99, lr=1e-3),
    "sgd": case("sgd", lr=0.2),
    "adafactor_sltrain": case("adafactor", "sltrain", rank=1, sp_ratio=0.1, beta1=0.5, train_scaling=True),
    "adam8bit_256": case("adam8bit", **EIGHT_BIT, adam8bit_block_size=256),
    "muon_plain_momentum": case("muon", muon_momentum=0.8, muon_nesterov=False, muon_scaling="match_rms_adamw"),
    "adam_mini": case("adam_mini", model="tied"),
    "adam_mini_sltrain": case("adam_mini", "sltrain", rank=5, sp_ratio=0.1, train_scaling=True),
    "mars": case("mars", **BETAS, mars_gamma=0.5),
    "mars_relora": relora("mars", **BETAS, model="tied", lr_1d=0.02, weight_decay_1d=0.3),
    "scale": case("scale", beta1=0.8),
    "scale_tied_lora": case("scale", "lora", model="tied", rank=5, beta1=0.8, lr_1d=0.01),
    "normuon": case("normuon", **BETAS, adam_eps=1e-10, normuon_beta2=0.8),
    "normuon_low_rank": case("normuon", "low-rank", **BETAS, adam_eps=1e-10, rank=5, muon_scaling="match_rms_adamw"),
    "ldadam_low_rank": case("ldadam", "low-rank", model="tied", **BETAS, rank=7, opt_rank=3, ldadam_rho=0.5),
    "muon_low_rank": case("muon", "low-rank", rank=5, lora_alpha=10),
    "soap_one_side": case("soap", **SOAP, max_precond_dim=10, shampoo_beta=0.8),
    "soap_low_rank": case("soap", "low-rank", **SOAP, max_precond_dim=10, rank=5, lora_alpha=10),
    "galore_adamw8bit": projecting("galore_adamw8bit", **EIGHT_BIT, rank=15),
    "galore_adamw8bit_as_published": projecting("galore_adamw8bit", **EIGHT_BIT, rank=15, bitsandbytes_eps=True),
    "golore_adamw8bit_as_published": projecting("golore_adamw8bit", **EIGHT_BIT, rank=15, bitsandbytes_eps=True),
    "galore_adafactor_rank_1": projecting("galore_adafactor", rank=1, galore_scale=0.5),
    "galore_adafactor_left": projecting("galore_adafactor", proj_type="left", beta1=0.9),
    "galore_full_limited": projecting("galore_adamw", model="tied", proj_type="full", galore_use_nl=True),
    "galore_right_above_the_smaller_side": projecting("galore_adamw", proj_type="right", rank=13),
    "fira_unlimited": projecting("fira_adamw", disable_nl=True, galore_scale=0.25),
    "fira_above_the_smaller_side": projecting("fira_adamw", rank=13, galore_scale=0.25),
    "apollo_svd_both_sides": projecting("apollo_adamw", proj="svd", proj_type="full"),
    "apollo_one_seed": projecting("apollo_adamw", proj="full", scale_type="channel", disable_nl=True, apollo_scale=2),
    "apollo_unprojected": projecting("apollo_adamw", proj_type="full", scale_type="channel"),
    "apollo_left_above_the_smaller_side": projecting("apollo_adamw", proj_type="left", rank=13),
    "spam_sparse_spikes": case("spam_adamw", density=0.5, update_gap=24, threshold=100, num_training_steps=26),
    "spam_sltrain": case("spam_adamw", "sltrain", rank=5, sp_ratio=0.1, density=0.5, update_gap=4, warmup_epoch=2),
    "spam_restarts": restarting("spam_adamw", "low-rank", restart_every=4, density=0.5, update_gap=3, warmup_epoch=2),
    "stable_spam": case("stable_spam_adamw", update_gap=3, total_T=5, gamma1=-1, gamma2=0.9, gamma3=0.8, eta=0.3),
    "golore_always_random": projecting("golore_adamw", proj_type="reverse_std", rank=13),
    "golore_both_sides": projecting("golore_adamw", proj_type="full", rand_ratio=0.3, galore_scale=0.5),
    "golore_adamw8bit": projecting("golore_adamw8bit", **EIGHT_BIT, rank=15, rand_ratio=0.5),
    "golore_layers_8bit": projecting("golore_adamw8bit", "golore", **EIGHT_BIT, rank=15, rand_ratio=0.5),
    "golore_layers_sgd": projecting("golore_sgd", "golore", rand_ratio=0.5, lr=0.2, rank=13),
    "lora_above_the_smaller_side": case("adamw", "lora", rank=13, train_scaling=True),
    "lora_apollo": case("apollo_adamw", "lora", rank=5, update_proj_gap=3, scale_type="channel"),
    "relora_without_reset": relora(reset_optimizer_on_relora=False),
    "relora_all_pruned": relora(relora_reset="all", optimizer_random_pruning=0.5, model="tied"),
    "relora_spam": relora("spam_adamw", threshold=0, density=0.5, update_gap=6, warmup_epoch=2),
    "relora_8bit": relora("adam8bit", **EIGHT_BIT | {"num_training_steps": 6}, rank=15),
    "low_rank_restarts": restarting("adamw", "low-rank", restart_every=3, train_scaling=True, lora_alpha=None),
    "low_rank_fira": case("fira_adamw", "low-rank", rank=7, lora_alpha=14, **PROJECTED_FACTORS),
    "sltrain_frozen_a": case("adamw", "sltrain", rank=5, sp_ratio=0.07, random_subspace=True),
    "sltrain_galore": case("galore_adamw", "sltrain", rank=7, sp_ratio=0.1, **PROJECTED_FACTORS),
    "restart_sltrain_apollo": restarting("apollo_adamw", "restart_sltrain", cycle_length=4, update_proj_gap=3),
    # At a scale of 2, rounding these weights to fp32 would alone move the gradient's norm by its whole tolerance.
    "loro_scaled": case("loro_optimizer", "low-rank", model="tied", rank=3, lora_alpha=2, cycle_length=4),
    "loro_above_half_the_smaller_side": case("loro_optimizer", "low-rank", rank=7, loro_period=3),
}
CASES = SAMPLED_CASES | OTHER_CASES


def optimizers_in(cases):
    return {options["optimizer"] for _, options in cases.values()}


# The sample has every optimizer: one that it lacks brings its first other case.
for case_name, other in OTHER_CASES.items():
    if other[1]["optimizer"] not in optimizers_in(SAMPLED_CASES):
        SAMPLED_CASES[case_name] = other

WARM_START = 3
WARM_CASES = {
    "relora": relora(**RAMPS | {"num_training_steps": WARM_START + 11}, relora=4),
    "galore": projecting("galore_adamw", update_proj_gap=2),
    "golore_layers": projecting("golore_adamw", "golore", update_proj_gap=2, rand_ratio=0.7),
}


@pytest.fixture(scope="module")
def text(real_text, tmp_path_factory):
    torch.set_num_threads(1)
    return bare_sample(tmp_path_factory.mktemp("text") / "tokens.bin", list(real_text)).path


def train(save_dir, text, model, options, status=0):
    config = save_dir.with_suffix(".json")
    config.write_text(json.dumps(SHAPE | MODELS[model]))
    data = {"data_path": text, "layout": "stream", "shuffle": False, "max_length": LENGTH, "total_batch_size": ROWS}
    flags = {"model_config": config, "save_dir": save_dir, "save_every": 1, "batch_size": 3, "threads": 1}
    flags |= data | options
    words = {name: str(value).lower() if isinstance(value, bool) else value for name, value in flags.items()}
    run("lm-train", *(f"--{name}={word}" for name, word in words.items() if word is not None), status=status)


def check_close(ours, theirs, allowed, *where):
    assert ours.shape == theirs.shape, where
    error = (ours - theirs).norm()
    assert error <= allowed, (*where, f"off by {error:.3g}, where {allowed:.3g} is allowed")


def check_codes(ours, theirs, key, block, *where):
    """Each code is a neighbour of the exact moment, and is drawn without bias. Takes the moment out of both states."""
    codes, found = ours.pop(key), ours.pop(f"{key}_scales")
    eight_bit.decode(theirs, key, block)
    exact = theirs.pop(key, torch.zeros(codes.shape)).double()
    assert codes.numel() >= eight_bit.SMALLEST_TENSOR, where
    scales = eight_bit.scales_of(exact, block)
    check_close(found, scales, TENSOR_TOLERANCE * scales.norm(), *where, key)
    matters = eight_bit.by_element(scales, block, codes) > 0
    places = eight_bit.exact_codes(exact, key, block)[matters]
    errors = codes[matters] - places
    assert (errors.abs() > 1.01).sum() <= OTHER_CODES * codes.numel(), (*where, key)
    errors = errors.clamp(-1, 1)
    five_sigmas = 2.5 * math.sqrt(len(errors))
    assert errors.sum().abs() <= five_sigmas, (*where, key, "biased")
    expected_farther = (places - places.round()).abs().sum()
    assert ((errors.abs() > 0.5).sum() - expected_farther).abs() <= five_sigmas, (*where, key, "not stochastic")


def check_state(ours, p, options, *where):
    theirs = dict(p.state)
    assert ours.pop("step") == theirs.pop("step", 0), where
    assert theirs.keys() <= ours.keys(), where
    if not p.state:
        ours.pop("mask", None)  # the next update draws it
    for key in eight_bit.CODEBOOKS:
        if f"{key}_scales" in ours:
            check_codes(ours, theirs, key, options.adam8bit_block_size, *where)
    for key, found in ours.items():
        if key in SIDES and not p.gradient.any():
            continue  # any basis will do
        found = found.double().squeeze()
        expected = torch.as_tensor(theirs.get(key, torch.zeros_like(found))).double().squeeze()
        check_close(found, expected, TENSOR_TOLERANCE * expected.norm(), *where, key)


def take_over_signs(layer, weights):
    """After a refactorisation, a column of B and its row of A may both be negated."""
    signs = (layer.a.value * weights[layer.a.name]).sum(1).sign()
    layer.a.value, layer.b.value = layer.a.value * signs[:, None], layer.b.value * signs


def check_updates(save_dir, text, model, options, weights, warm_start=0):
    """`weights` are those before the first update, but for GoLore's factors, which start at zero."""
    if options.peft_model == "golore":
        weights = {name: value * (".lora_" not in name) for name, value in weights.items()}
    llama = in_float64(LlamaForCausalLM(LlamaConfig(**SHAPE | MODELS[model])))
    tokens, lines, state = torch.tensor(read_tokens(text)), metrics(save_dir), {}
    assert [line["update_step"] for line in lines] == list(range(warm_start + 1, options.num_training_steps + 1))
    for line in lines:
        k, before = line["update_step"], weights
        trainer = Trainer(llama, options, before, warm_start)
        for p in trainer.trained:
            p.state = state.get(p.name, {})
        expected = trainer.update(k, stream_batch(k, tokens, ROWS, LENGTH))

        assert line["lr"] == pytest.approx(expected["lr"], rel=1e-7, abs=0), k
        assert line["loss"] == pytest.approx(expected["loss"], abs=LOSS_TOLERANCE), k
        assert line["gradnorm"] == pytest.approx(expected["gradnorm"], rel=NORM_TOLERANCE), k
        weights = read_weights(save_dir, k)
        state = read_state(save_dir, k, weights)
        assert state.keys() == {p.name for p in trainer.trained}
        for p in trainer.trained:
            check_state(dict(state[p.name]), p, options, k, p.name)
        if not any(p.state for p in trainer.trained):
            for layer in trainer.layers:
                take_over_signs(layer, weights)
        for name, p in trainer.parameters.items():
            theirs = p.value.double()
            allowed = TENSOR_TOLERANCE * (theirs - before[name]).norm() + ROUNDING * theirs.norm()
            check_close(weights[name], theirs, allowed, k, name)


@pytest.mark.quick
def test_every_registered_optimizer_has_a_case():
    """test_schedule_free_weights.py has that optimizer's reference. A per-layer name takes the plain name's step."""
    names = {name.removesuffix("_per_layer") for name in registered("optimizer")} - {"schedule_free_adamw"}
    assert optimizers_in(CASES) <= names
    if lacking := sorted(names - optimizers_in(CASES)):
        pytest.skip(
            f"the formula of {' and '.join(lacking)} is not compared with PyTorch. For that, write a function like "
            "lion in tests/support/torch_methods/full_rank.py, with the state names of your C file. In that folder, "
            "add it to RULES in trainer.py, and add your flags to Options in parts.py. Then add a case to OTHER_CASES "
            "in tests/reference/test_methods.py"
        )


@pytest.mark.quick
@pytest.mark.parametrize("name", CASES if FULL else SAMPLED_CASES)
def test_each_update_agrees(name, text, tmp_path):
    model, options = CASES[name]
    train(tmp_path / "run", text, model, options)
    check_updates(tmp_path / "run", text, model, Options(**options), read_weights(tmp_path / "run", 1))


@pytest.mark.parametrize("name", ["spam_sparse", "golore_late", "relora_random_pruning"])
def test_other_draws_would_fail(name, text, tmp_path):
    model, options = CASES[name]
    train(tmp_path / "run", text, model, options)
    with pytest.raises(AssertionError, match="off by"):
        check_updates(
            tmp_path / "run", text, model, replace(Options(**options), seed=8), read_weights(tmp_path / "run", 1)
        )


@pytest.mark.parametrize("name", WARM_CASES if FULL else ["relora"])
def test_a_warm_start_keeps_the_weights_and_the_place_in_the_data(name, text, tmp_path):
    model, options = WARM_CASES[name]
    train(tmp_path / "dense", text, model, COMMON | {"stop_after": WARM_START}, status=75)
    train(tmp_path / "run", text, model, options | {"continue_from": tmp_path / "dense"})
    weights = read_weights(tmp_path / "run", WARM_START + 1) | read_weights(tmp_path / "dense", WARM_START)
    assert options["peft_model"] != "relora" or not any(weights[name].any() for name in weights if "lora_B" in name)
    check_updates(tmp_path / "run", text, model, Options(**options), weights, WARM_START)


@pytest.mark.parametrize("optimizer", ["adamw", "loro_optimizer"])
def test_low_rank_factors_start_as_their_authors_draw_them(optimizer, text, tmp_path):
    train(tmp_path / "run", text, *case(optimizer, "low-rank", "wide", rank=24, loro_period=4, stop_after=1), status=75)
    factors = [value for name, value in read_weights(tmp_path / "run", 1).items() if ".lora_" in name]
    assert len(factors) == 14
    for factor in factors:
        variance = 2 / sum(factor.shape) if optimizer == "loro_optimizer" else 1 / (3 * factor.shape[1])
        assert factor.std() == pytest.approx(math.sqrt(variance), rel=0.1)
        assert (factor.abs().max() > 2 * factor.std()) == (optimizer == "loro_optimizer")  # normal, or uniform


@pytest.mark.parametrize("name", ["relora_zeroing", "sltrain_fira_restarts", "loro", "golore_layers"])
def test_a_stock_llama_loads_the_export_from_the_middle_of_a_cycle(name, text, tmp_path):
    model, options = CASES[name]
    train(tmp_path / "run", text, model, options | {"stop_after": 6, "save_every": None}, status=75)
    run("lm-convert", tmp_path / "run", tmp_path / "export")
    rows = stream_batch(1, torch.tensor(read_tokens(text)), ROWS, LENGTH).tolist()
    ours = evaluate(tmp_path / "run", text, "stream", LENGTH, ROWS * LENGTH)
    assert mean_loss(load_llama(tmp_path / "export"), rows) == pytest.approx(ours["loss"], abs=1e-5)
