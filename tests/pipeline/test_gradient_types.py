"""Gradients that are stored in bf16 (--grad_dtype), or sent in it (--reduce_dtype)."""

import json
from itertools import cycle, product

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.comparisons import check_losses, check_same_bits, check_same_values
from support.device_runs import check_resume
from support.methods import (
    ALWAYS_PER_LAYER,
    DROPOUT,
    GRADIENT_TYPES,
    LAYER_FORMS,
    METHODS,
    ONE_PASS,
    SHARDINGS,
    UPDATES,
    deep_model,
    event_of,
    mixed_groups,
    options_of,
)
from support.programs import FULL, run
from support.results import checkpoint_arrays, update_metrics
from support.sampling import sample

STORED, SENT, BOTH = GRADIENT_TYPES.values()
EARLY = {"project_early": "true", "grad_clipping": 0}


def plan(small, ranks, **options):
    arguments = small.arguments(None, {"device": "cpu"} | options)
    return json.loads(run("lm-train", "--plan", "--json", *arguments, f"--ranks={ranks}").stdout)


def first_gradient(small, save_dir, ranks, **options):
    small.train(save_dir, ranks, **options | {"num_training_steps": 1, "warmup_steps": 0}, save_gradients_every=1)
    tensors = load_file(save_dir / "gradients/step_1.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


@pytest.mark.parametrize(("ranks", "sharding"), sample([(1, "none"), (2, "full"), (2, "optimizer")], 3))
def test_terms_far_below_the_spacing_add_up_without_bias(ranks, sharding, small, tmp_path):
    """All 1,024 micro-batches are equal. A sum that is rounded to the nearest stops growing by the 512th term."""
    count = 1024
    (tmp_path / "same.jsonl").write_text('{"text": "abc"}\n' * count)
    run("lm-tokenize", "--tokenizer", "bytes", "--output", tmp_path, tmp_path / "same.jsonl")
    options = options_of("adamw", tmp_path, data_path=tmp_path / "same.bin", layout="pad", max_length=4)
    exact = first_gradient(small, tmp_path / "exact", 1, **options | {"total_batch_size": 1, "batch_size": 1})
    options |= BOTH | {"total_batch_size": count, "batch_size": 1, "sharding": sharding}
    found = first_gradient(small, tmp_path / "found", ranks, **options)
    assert not (found.view(np.uint32) & 0xFFFF).any()
    assert not found[exact == 0].any()
    ratios = found[exact != 0].astype(float) / exact[exact != 0]
    assert ratios.size > 10000
    assert ratios.mean() == pytest.approx(1, abs=2e-3)
    assert ratios.std() < 0.06


@pytest.mark.parametrize("tied", [False, True])
def test_strips_make_up_the_gradient(tied, small, tmp_path):
    """One rank computes the embedding's and the head's gradients in several strips, of unequal sizes. The head
    has two chunks of tokens in the first of the two micro-batches."""
    model = {"vocab_size": 66001, "tie_word_embeddings": tied}
    options = options_of("sgd", tmp_path, model=model, layout="stream", total_batch_size=24, batch_size=23)
    exact = first_gradient(small, tmp_path / "exact", 1, **options)
    found = first_gradient(small, tmp_path / "found", 1, **options, **STORED)
    assert np.linalg.norm(found - exact) < 2**-7 * np.linalg.norm(exact)
    assert not found[exact == 0].any()


@pytest.mark.parametrize("name", sample(LAYER_FORMS, 4, first=1))
def test_each_form_of_layer_gives_its_gradient_in_strips(name, small, tmp_path):
    options = options_of(name, tmp_path)
    options |= {"factor_init": "xavier"} if "lora" in name else {}
    exact = first_gradient(small, tmp_path / "exact", 1, **options)
    found = first_gradient(small, tmp_path / "found", 1, **options, **STORED)
    assert np.linalg.norm(found - exact) < 2**-7 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", sample(["adamw", "golore", "muon"], 3))
def test_per_layer_updates_keep_bf16_gradients_and_their_values(name, runs):
    options = {"model": deep_model(name)} | STORED | ONE_PASS
    check_same_values(runs.train(name, **options, per_layer="true"), runs.train(name, **options))


@pytest.mark.parametrize("way", sample([{"batch_size": 2}, {"batch_size": 7}, ONE_PASS | {"per_layer": "true"}], 3))
def test_strips_serve_early_projection_beside_frozen_tensors(way, runs):
    options = mixed_groups("galore_adamw") | EARLY | way
    check_losses(runs.train("galore_adamw", **options, **STORED), runs.train("galore_adamw", **options), "bfloat16")


def test_second_moments_of_rows_take_the_same_draws_in_every_shard(runs):
    options = {"ranks": 2, "state_dtype": "bfloat16", "batch_size": 7, "grad_clipping": 0}
    found = runs.train("adam_mini", **options, sharding="optimizer")
    check_same_values(found, runs.train("adam_mini", **options))
    means = [a for name, a in checkpoint_arrays(found, UPDATES, "optimizer").items() if name.endswith("_mean")]
    assert not any((a.view(np.uint32) & 0xFFFF).any() for a in means if a.size > 1)


CARRIERS = ["muon", "soap", "ldadam", "mars"]  # These methods work in the gradient's memory.
COMPUTE_TYPES = [{}, {"dtype": "bfloat16", "master_weights": "false", "state_dtype": "bfloat16"}]
COMPUTE_TYPES += [{"dtype": "float16", "loss_scale": 1024}]
ACCUMULATING = [name for name in METHODS if name not in ALWAYS_PER_LAYER]
CASES = product(ACCUMULATING, COMPUTE_TYPES) if FULL else zip([*CARRIERS, "sgd"], cycle(COMPUTE_TYPES[::-1]))


@pytest.mark.parametrize(("name", "types"), list(CASES), ids=str)
def test_a_method_follows_fp32_gradients_within_the_planned_memory(name, types, small, tmp_path):
    """The clipping is active, so that a method may scale the gradient in its memory. In the null space of SOAP's Gram
    matrices the gradient is only rounding, so its eps must be above that of bf16."""
    options = options_of(name, tmp_path, **types, grad_clipping=0.1) | ({"adam_eps": 1e-4} if name == "soap" else {})
    assert "the plan lacks it" not in small.train(tmp_path / "found", **options, **STORED).stderr
    small.train(tmp_path / "expected", **options)
    check_losses(tmp_path / "found", tmp_path / "expected", "bfloat16")


def test_a_result_in_the_gradient_s_memory_stays_fp32(runs):
    """LDAdam's next basis lies there. Rounded to bf16, it would be orthonormal only to about 2^-9."""
    state = checkpoint_arrays(runs.train("ldadam", **STORED, ranks=2), UPDATES, "optimizer")
    bases = [a for name, a in state.items() if name.endswith("basis")]
    assert len(bases) == 7
    for p in bases:
        gram = p.T @ p if p.shape[0] > p.shape[1] else p @ p.T
        assert np.abs(gram - np.eye(len(gram))).max() < 1e-5


@pytest.mark.parametrize(("name", "sharding"), sample(zip(ACCUMULATING, cycle(SHARDINGS[1:])), 30, first=14))
def test_no_mode_changes_a_draw(name, sharding, runs):
    """A sum of two terms has no order. Clipping is off, as the norm's sum has another order."""
    options = {"model": deep_model(name), "ranks": 2} | BOTH | ONE_PASS | DROPOUT
    options |= {"batch_size": 7}
    check_same_values(runs.train(name, **options, sharding=sharding), runs.train(name, **options))


def test_inspection_changes_no_bit_and_measures_the_stored_gradient(runs):
    options = STORED | {"log_tensors_every": 2, "log_spectra_every": 2}
    found = runs.train("adamw", **options)
    check_same_bits(found, runs.train("adamw", **STORED))
    lines = [json.loads(line) for line in (found / "tensors.jsonl").read_text().splitlines()]
    norms = [line["grad_norm"] for line in lines if line["update_step"] == 2]
    assert np.linalg.norm(norms) == pytest.approx(update_metrics(found)[1]["gradnorm"], rel=1e-5)


@pytest.mark.parametrize("name", sample(METHODS, 60, first=list(METHODS).index("galore_adamw")))
def test_a_resume_gives_the_same_bits(name, small, tmp_path):
    check_resume(small, tmp_path, options_of(name, tmp_path, **BOTH), stop=(event_of(name) or 4) - 1)


TRAFFIC = [("ldadam", {}), ("galore_adamw", EARLY | {"sharding": "optimizer", "batch_size": 2})]
TRAFFIC += [("muon", {}), ("lora", {"sharding": "full"}), ("adam8bit_per_layer", {"sharding": "full"})]


@pytest.mark.parametrize(("name", "changes"), TRAFFIC if FULL else TRAFFIC[:2], ids=str)
def test_planned_traffic_is_the_metric(name, changes, small, tmp_path):
    options = options_of(name, tmp_path, layout="stream", num_training_steps=5, **changes, **BOTH)
    planned = plan(small, 2, **options)
    small.train(tmp_path / "run", 2, **options)
    sent = [line["bytes_sent"] for line in update_metrics(tmp_path / "run")]
    assert (sent[2], sent[4]) == (planned["bytes_sent"], planned["bytes_sent_at_refresh"])


def test_the_plan_halves_the_gradients_and_the_traffic(small):
    """Backward's fp32 buffers count as gradients too. Per-layer updates have only those."""
    wide, stored, sent = (plan(small, 2, **options) for options in ({}, STORED, SENT))
    buffers = plan(small, 2, per_layer="true", **ONE_PASS)["memory"]["gradients"]
    assert 2 * (stored["memory"]["gradients"] - buffers) == wide["memory"]["gradients"] == sent["memory"]["gradients"]
    assert 2 * sent["bytes_sent"] == wide["bytes_sent"] == stored["bytes_sent"]
