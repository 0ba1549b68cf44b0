"""On real C4, logits, gradients and AdamW updates agree with transformers and PyTorch.

In bf16, each gradient's error is held to a multiple of the error of PyTorch's autocast.
"""

import math

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support.programs import FULL, run
from support.results import checkpoint_weights, update_metrics
from support.rows import count_tokens, make_rows, sequences_of
from support.torch_llama import in_float64, logits_and_loss, random_llama, relative_error

# A tensor's relative error is the norm of the difference over the norm of the reference.
LOGIT_TOLERANCE = 1e-4  # absolute, for every logit
LOSS_TOLERANCE = 2e-5  # absolute
GRADIENT_TOLERANCE = 1e-4  # relative
MOVEMENT_TOLERANCE = 1e-3  # relative to how far training moved the tensor


def shape(width, inner, heads, key_value_heads, **others):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 2, "vocab_size": 32100}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": key_value_heads, **others}


MODELS = {
    "plain": shape(64, 176, 2, 2),
    "grouped_tied": shape(48, 100, 6, 2, tie_word_embeddings=True, rms_norm_eps=1e-5),
    "own_head_dim": shape(32, 85, 4, 2, head_dim=24, rope_parameters={"rope_type": "default", "rope_theta": 5e5}),
    "odd_widths": shape(39, 101, 3, 1, head_dim=10, num_hidden_layers=3, tie_word_embeddings=True),
}
LAYOUTS = ["pad", "pack", "stream"]
EVERY_CASE = [(name, layout) for name in MODELS for layout in LAYOUTS]
SAMPLED_CASES = [("plain", "pad"), ("grouped_tied", "pack"), ("own_head_dim", "pack"), ("odd_widths", "pad")]


def saved_model(name, folder):
    model = random_llama(**MODELS[name])
    model.save_pretrained(folder)
    return model


def first_step(folder, sample, layout, dtype="float32"):
    """Our logits, loss and gradients on the first rows, and the sequences of those rows."""
    length, count = 203, 6
    rows = make_rows(sample.documents, layout, length)[:count]
    sequences = sequences_of(rows)
    if layout != "stream":
        assert len({len(sequence) for sequence in sequences}) > 1, "the batch must be ragged"
    output = folder / "step.safetensors"
    batch = ["--data_path", sample.path, "--layout", layout, "--max_length", length, "--rows", count]
    run("dump_step", "--checkpoint", folder / "model", *batch, "--dtype", dtype, "--output", output)
    dump = load_file(output)
    output.unlink()  # 150 MB of logits
    return dump, sequences


@pytest.mark.parametrize(("name", "layout"), EVERY_CASE if FULL else [*SAMPLED_CASES, ("plain", "stream")])
def test_logits_and_gradients(name, layout, t5_c4, tmp_path):
    model = saved_model(name, tmp_path / "model")
    ours, sequences = first_step(tmp_path, t5_c4, layout)
    if layout == "stream":  # on these rows, PyTorch's own fp32 logits for odd_widths are 1.5e-4 from the exact ones
        model = in_float64(model)
    logits, loss = logits_and_loss(model, sequences)
    loss.backward()

    assert ours.keys() == {"logits", "loss", *dict(model.named_parameters())}
    assert ours["logits"].shape == logits.shape
    assert np.abs(ours["logits"] - logits.detach().numpy()).max() <= LOGIT_TOLERANCE
    assert ours["loss"].item() == pytest.approx(loss.item(), abs=LOSS_TOLERANCE)
    for key, parameter in model.named_parameters():
        assert relative_error(ours[key], parameter.grad.numpy()) <= GRADIENT_TOLERANCE, key


@pytest.mark.parametrize("name", MODELS if FULL else ["grouped_tied"])
def test_bf16_gradients_are_about_as_near_to_fp32_as_autocast_s(name, t5_c4, tmp_path):
    """Autocast keeps the residual stream in fp32, so its error is a little smaller."""
    model = saved_model(name, tmp_path / "model")
    ours, sequences = first_step(tmp_path, t5_c4, "pad", "bfloat16")
    gradients = []
    for mixed in (False, True):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            _, loss = logits_and_loss(model, sequences)
        loss.backward()
        gradients.append({key: parameter.grad.numpy().copy() for key, parameter in model.named_parameters()})
    exact, autocast = gradients
    ratios = [relative_error(ours[key], exact[key]) / relative_error(autocast[key], exact[key]) for key in exact]
    assert np.median(ratios) < 1.5 and all(0.1 < ratio < 3 for ratio in ratios), ratios


@torch.no_grad()
def rotate_adjacent_pairs(model):
    """Reorders each head's queries and keys, so that RoPE pairs component 2i with 2i + 1 as Meta's code does."""
    half = model.config.head_dim // 2
    for layer in model.model.layers:
        for weight in (layer.self_attn.q_proj.weight, layer.self_attn.k_proj.weight):
            weight.copy_(weight.view(-1, half, 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape))


@pytest.mark.parametrize("name", MODELS if FULL else ["grouped_tied"])
def test_the_other_rope_layout_would_fail(name, t5_c4, tmp_path):
    model = saved_model(name, tmp_path / "model")
    ours, sequences = first_step(tmp_path, t5_c4, "pad")
    rotate_adjacent_pairs(model)
    with torch.no_grad():
        logits, _ = logits_and_loss(model, sequences)
    assert np.abs(ours["logits"] - logits.numpy()).max() > 1000 * LOGIT_TOLERANCE


UPDATES, WARMUP, ROWS, LENGTH = 20, 3, 4, 100
LR, MIN_LR_RATIO, WEIGHT_DECAY, CLIPPING = 2e-3, 0.1, 0.1, 1.0


def cosine(finished):
    if finished < WARMUP:
        return finished / WARMUP
    progress = (finished - WARMUP) / (UPDATES - WARMUP)
    return MIN_LR_RATIO + (1 - MIN_LR_RATIO) * (1 + math.cos(math.pi * progress)) / 2


def train_in_pytorch(model, rows):
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=LR, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, cosine)
    losses, norms = [], []
    for first in range(0, len(rows), ROWS):
        optimizer.zero_grad()
        _, loss = logits_and_loss(model, sequences_of(rows[first : first + ROWS]))
        loss.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad.double() for parameter in parameters])
        torch.nn.utils.clip_grads_with_norm_(parameters, CLIPPING, norm)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        norms.append(norm.item())
    return losses, norms


def train_in_lmsuite(initial, sample, layout, save_dir):
    options = {
        "init_from": initial,
        "save_dir": save_dir,
        "data_path": sample.path,
        "layout": layout,
        "shuffle": "false",
        "max_length": LENGTH,
        "total_batch_size": ROWS,
        "batch_size": ROWS - 1,  # so that gradients accumulate
        "num_training_steps": UPDATES,
        "warmup_steps": WARMUP,
        "lr": LR,
        "min_lr_ratio": MIN_LR_RATIO,
        "weight_decay": WEIGHT_DECAY,
        "grad_clipping": CLIPPING,
        "dtype": "float32",
    }
    run("lm-train", *(f"--{name}={value}" for name, value in options.items()))
    return update_metrics(save_dir), checkpoint_weights(save_dir, UPDATES)


@pytest.mark.parametrize(("name", "layout"), EVERY_CASE if FULL else SAMPLED_CASES[1::2])
def test_twenty_updates(name, layout, t5_c4, tmp_path):
    """Adam magnifies the rounding of a gradient near 0: PyTorch's own fp32 run can end 1.2e-3 from its fp64 one."""
    model = in_float64(saved_model(name, tmp_path / "model"))
    initial = {key: parameter.detach().numpy().copy() for key, parameter in model.named_parameters()}
    rows = make_rows(t5_c4.documents, layout, LENGTH)[: UPDATES * ROWS]

    updates, weights = train_in_lmsuite(tmp_path / "model", t5_c4, layout, tmp_path / "run")
    losses, norms = train_in_pytorch(model, rows)

    assert max(norms) > CLIPPING, "clipping must take part"
    assert [line["loss"] for line in updates] == pytest.approx(losses, abs=LOSS_TOLERANCE)
    assert [line["gradnorm"] for line in updates] == pytest.approx(norms, rel=GRADIENT_TOLERANCE)
    assert updates[-1]["tokens_seen"] == count_tokens(rows, layout, LENGTH)
    assert weights.keys() == initial.keys()
    for key, parameter in model.named_parameters():
        assert weights[key].shape == parameter.shape, key
        movement = parameter.detach().numpy() - initial[key]
        assert relative_error(weights[key] - initial[key], movement) <= MOVEMENT_TOLERANCE, key
