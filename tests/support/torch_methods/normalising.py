"""Adam-mini, MARS and SCALE, whose rule for matrices covers the embedding and the head too."""

import math
from dataclasses import replace

from support.torch_methods.full_rank import adamw
from support.torch_methods.moments import direction_and_size, torch_step

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def takes_matrix_rule(p):
    return p.is_target or p.name in (EMBEDDING, HEAD)


def for_vectors(u, default_lr, **changes):
    lr = default_lr if u.options.lr_1d is None else u.options.lr_1d
    return replace(u, rate=u.rate * lr / u.options.lr, options=replace(u.options, **changes))


def adam_mini(u, p):
    is_norm = p.name.endswith("norm.weight")
    if not (is_norm or takes_matrix_rule(p)):
        return adamw(u, p)
    o, t = u.options, p.count_step()
    by_heads = ("q_proj" in p.name or "k_proj" in p.name) and "lora_A" not in p.name
    runs = p.gradient.reshape(-1, p.gradient.shape[-1] * (u.head_dim if by_heads else 1))
    first = p.average("exp_avg", o.adam_beta1, p.gradient) / (1 - o.adam_beta1**t)
    second = p.average("exp_avg_sq_mean", o.adam_beta2, runs.square().mean(1)) / (1 - o.adam_beta2**t)
    if not is_norm:
        p.decay(u)
    step = first.reshape(runs.shape) / (second.reshape(-1, 1).sqrt() + (o.adam_eps or 1e-8))
    p.value = p.value - u.rate * step.reshape(p.value.shape)


def mars(u, p):
    o = u.options
    if not takes_matrix_rule(p):
        return adamw(for_vectors(u, 3e-3, adam_beta1=0.9, adam_beta2=0.95, weight_decay=o.weight_decay_1d), p)
    change = p.gradient - p.state.get("last_grad", 0)
    corrected = p.gradient + o.mars_gamma * o.adam_beta1 / (1 - o.adam_beta1) * change
    p.state["last_grad"] = p.gradient
    p.decay(u)
    p.value -= torch_step(u, p, corrected / corrected.norm().clamp(min=1))


def scale(u, p):
    if not takes_matrix_rule(p):
        u = for_vectors(u, 0.02, adam_eps=u.options.adam_eps or 1e-8)
        p.decay(u)
        p.value -= math.prod(direction_and_size(u, p, p.gradient))
        return
    p.count_step()
    x = p.average("momentum_buffer", u.options.beta1, p.gradient) if p.name == HEAD and u.options.beta1 else p.gradient
    p.decay(u)
    p.value -= u.rate * x / x.square().mean(0 if p.name == EMBEDDING else 1, keepdim=True).sqrt().clamp(min=1e-8)
