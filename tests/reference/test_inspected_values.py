"""Logged norms, spectra, kept energies and saved gradients equal PyTorch's.

PyTorch repeats each step in fp64, from the checkpoint before it."""

import json
from dataclasses import replace

import pytest
import torch
from support.inspecting import INSPECTED, saved_gradients, tensor_lines
from support.programs import FULL
from support.results import update_metrics
from support.samples import read_tokens
from support.small_run import CONFIG
from support.torch_llama import in_float64
from support.torch_methods.checkpoints import read_state, read_weights
from support.torch_methods.parts import Options
from support.torch_methods.trainer import Trainer, stream_batch
from transformers import LlamaConfig, LlamaForCausalLM

GRADIENT_TOLERANCE = 2e-5  # relative to the gradient's norm
UPDATE_TOLERANCE = 1e-3  # relative to the distance that a weight moved
ROUNDING = 2.0**-22  # of a weight in fp32, relative
ROWS, LENGTH, STEPS = 5, 24, 5

# The warm-up gives step 1 a learning rate of 0, so its checkpoint has the first weights.
COMMON = {"num_training_steps": STEPS, "warmup_steps": 1, "lr": 0.01, "weight_decay": 0.1, "grad_clipping": 0.5}
PROJECTING = {"rank": 5, "update_proj_gap": 3}
FACTORS = {"optimizer": "adamw", "rank": 5, "lora_alpha": 8}
UNCLIPPED = {"grad_clipping": 0}

# name: (the options that PyTorch shares, those of lm-train alone)
SAMPLED_CASES = {
    "adamw_tied_sharded": ({"optimizer": "adamw"}, {"tied": True, "ranks": 2, "sharding": "full"}),
    "galore_early": ({"optimizer": "galore_adamw"} | PROJECTING | UNCLIPPED, {"project_early": "true"}),
    "fira": ({"optimizer": "fira_adamw", "galore_scale": 0.25} | PROJECTING, {}),
    "golore_layers": ({"optimizer": "golore_adamw", "peft_model": "golore", "rand_ratio": 0.5} | PROJECTING, {}),
    "ldadam": ({"optimizer": "ldadam", "rank": 5, "adam_beta1": 0.85, "adam_beta2": 0.98}, {}),
    "relora": (FACTORS | {"peft_model": "relora", "relora": 3}, {}),
}
OTHER_CASES = {
    "galore_both_sides_per_layer": (
        {"optimizer": "galore_adamw", "proj_type": "full"} | PROJECTING | UNCLIPPED,
        {"per_layer": "true", "project_early": "true", "batch_size": None, "ranks": 2, "sharding": "optimizer"},
    ),
    "galore_adafactor": ({"optimizer": "galore_adafactor"} | PROJECTING, {"ranks": 2}),
    "golore_sgd": ({"optimizer": "golore_sgd", "rand_ratio": 0.5} | PROJECTING, {}),
    "apollo_svd": ({"optimizer": "apollo_adamw", "proj": "svd"} | PROJECTING, {}),
    "apollo_random": ({"optimizer": "apollo_adamw"} | PROJECTING, {}),
    "sltrain": (FACTORS | {"peft_model": "sltrain", "sp_ratio": 0.1, "train_scaling": True, "lora_alpha": None}, {}),
}
CASES = SAMPLED_CASES | OTHER_CASES


def check_spectrum(line, key, matrix, allowed):
    expected = torch.linalg.svdvals(matrix)
    assert line.pop(f"{key}_singular_values") == pytest.approx(expected.tolist(), abs=allowed), key
    stable_rank = line.pop(f"{key}_stable_rank")
    if not matrix.any():
        assert stable_rank is None
    elif 100 * allowed < expected[0]:
        expected_rank = (matrix.norm() / expected[0]).item() ** 2
        assert stable_rank == pytest.approx(expected_rank, rel=4 * allowed / expected[0].item()), key


def kept_energy(gradient, bases):
    kept = bases["left_basis"].T @ gradient if "left_basis" in bases else gradient
    kept = kept @ bases["right_basis"].T if "right_basis" in bases else kept
    return (kept.norm() / gradient.norm()).item() ** 2


def expected_energies(options, gradients, clipping, state_before, state, weights):
    """LDAdam projects the clipped gradient plus its error, and in GoLore's layers the frozen factor is the basis."""
    if options.optimizer == "adamw" or (options.optimizer == "apollo_adamw" and options.proj != "svd"):
        return {}
    energies = {}
    for name in (name for name in state if "_proj." in name):
        module, projected, bases = name.split("_proj.")[0] + "_proj", gradients[name], state[name]
        if options.optimizer == "ldadam":
            projected = clipping * projected + state_before[name]["error"]
        if options.peft_model == "golore":
            side, basis = ("right_basis", "lora_A") if "lora_B" in name else ("left_basis", "lora_B")
            (basis,) = (weights[key] for key in weights if key.startswith(f"{module}.{basis}"))
            projected, bases = gradients[f"{module}.weight"], {side: basis}
        energies[name] = kept_energy(projected, bases)
    return energies


def check_step(save_dir, k, llama, options, rows):
    first, before, after = (read_weights(save_dir, step) for step in (1, k - 1, k))
    if options.peft_model == "golore":  # The first refresh has set the bases.
        first = {name: value * (".lora_" not in name) for name, value in first.items()}
    state_before = read_state(save_dir, k - 1, before)
    unclipped = Trainer(llama, replace(options, grad_clipping=0), before)
    floats = [p for p in unclipped.parameters.values() if p.value.is_floating_point()]
    unclipped.find_gradients(rows, floats)
    gradients = {p.name: p.gradient for p in floats}

    trainer = Trainer(llama, options, before)
    trainer.merge_and_reset = lambda update: None  # A merge is no part of the update.
    for p in trainer.trained:
        p.state = dict(state_before[p.name])
    norm = trainer.update(k, rows)["gradnorm"]
    clipping = options.grad_clipping / (norm + 1e-6) if options.grad_clipping else 1
    assert clipping <= 1
    energies = expected_energies(options, gradients, clipping, state_before, read_state(save_dir, k, after), after)
    mean = update_metrics(save_dir)[k - 1].get("optimizer/kept_energy")
    assert mean == (pytest.approx(sum(energies.values()) / len(energies), rel=1e-4) if energies else None)

    lines, saved = tensor_lines(save_dir)[k], saved_gradients(save_dir, k)
    assert lines.keys() == saved.keys() == {p.name for p in trainer.trained}
    for p in trainer.trained:
        line, gradient, update = lines[p.name], gradients[p.name], p.value - before[p.name]
        of_gradient, of_weight = GRADIENT_TOLERANCE * gradient.norm().item(), ROUNDING * p.value.norm().item()
        of_update = UPDATE_TOLERANCE * update.norm().item() + of_weight
        assert (saved[p.name].dtype, saved[p.name].shape) == ("float32", gradient.shape)
        assert (torch.tensor(saved[p.name]) - gradient).norm() <= of_gradient, p.name
        assert line.pop("grad_norm") == pytest.approx(gradient.norm().item(), abs=of_gradient), p.name
        assert line.pop("update_norm") == pytest.approx(update.norm().item(), abs=of_update), p.name
        assert line.pop("weight_norm") == pytest.approx(after[p.name].norm().item(), rel=1e-6), p.name
        if p.name in energies:
            assert line.pop("kept_energy") == pytest.approx(energies[p.name], rel=1e-4), p.name
        if "_proj." in p.name and gradient.ndim == 2:
            assert line.pop("change_since_step") == 0
            check_spectrum(line, "grad", gradient, of_gradient)
            check_spectrum(line, "update", update, of_update)
            check_spectrum(line, "total_change", after[p.name] - first[p.name], 4 * ROUNDING * after[p.name].norm())

    if options.peft_model != "full-rank":
        for now, then in zip(*(Trainer(llama, options, weights).layers for weights in (after, first)), strict=True):
            line = lines[now.b.name if now.b.name in lines else now.a.name]
            check_spectrum(line, "merged_change", now.dense() - then.dense(), ROUNDING * now.dense().norm().item())
    assert not any(lines.values())


@pytest.mark.parametrize("name", CASES if FULL else SAMPLED_CASES)
def test_every_number_agrees(name, small, tmp_path):
    torch.set_num_threads(1)
    options, own = COMMON | CASES[name][0], dict(CASES[name][1])
    config = CONFIG | {"num_hidden_layers": 1, "tie_word_embeddings": own.pop("tied", False)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = {"model_config": tmp_path / "config.json", "data_path": small.tokens, "layout": "stream"}
    flags |= {"shuffle": "false", "max_length": LENGTH, "total_batch_size": ROWS, "batch_size": 2, "save_every": 1}
    flags |= {key: "true" if value is True else value for key, value in options.items()} | own | INSPECTED
    small.train(tmp_path / "run", **flags)

    llama, tokens = in_float64(LlamaForCausalLM(LlamaConfig(**config))), torch.tensor(read_tokens(small.tokens))
    for k in range(2, STEPS + 1):
        check_step(tmp_path / "run", k, llama, Options(**options), stream_batch(k, tokens, ROWS, LENGTH))
