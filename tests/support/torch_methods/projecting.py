"""GaLore, Fira, APOLLO, GoLore's optimizer form and LDAdam.

A regular tensor has no basis, so `down` and `up` pass it on."""

import math

import torch

from support.torch_methods.bases import down, gaussian_basis, polar_factor, sides, singular_basis, up
from support.torch_methods.full_rank import adamw, hugging_face_adamw
from support.torch_methods.moments import (
    adafactor_step,
    direction_and_size,
    eight_bit_step,
    hugging_face_step,
    torch_step,
)


def svd_basis(u, p, side, rank):
    return singular_basis(side, p.gradient, rank)


def apollo_basis(u, p, side, rank):
    if u.options.proj == "svd":
        return svd_basis(u, p, side, rank)
    name = "" if u.options.proj == "full" else p.name
    return gaussian_basis(side, p.gradient, rank, 0, name, u.number) / math.sqrt(rank)


def is_late(u):
    return u.number - 1 >= u.options.rand_ratio * u.options.num_training_steps


def golore_basis(u, p, side, rank):
    if not is_late(u):
        return svd_basis(u, p, side, rank)
    return polar_factor(gaussian_basis(side, p.gradient, rank, u.options.seed, p.name, u.number))


def project(u, p, new_basis=svd_basis, carried=None):
    """Gives the projected gradient. `carried` names the state that follows a new basis."""
    o = u.options
    if p.is_target and p.state.get("step", 0) % o.update_proj_gap == 0:
        rank = min(o.rank if o.opt_rank == -1 else o.opt_rank, *p.value.shape)
        bases = {side: new_basis(u, p, side, rank) for side in sides(o.proj_type, p.value.shape)}
        if carried in p.state:
            p.state[carried] = down(bases, up(p.state, p.state[carried]))
        p.state |= bases
    return down(p.state, p.gradient)


def limit(p, x):
    last = p.state.get("limiter_norm", 0)
    excess = max(x.norm() / (last + 1e-8), 1.01) / 1.01 if last != 0 else 1
    p.state["limiter_norm"] = x.norm() / excess
    return x / excess


def scaled_up(u, p, x):
    return u.options.galore_scale * up(p.state, x) if p.is_target else x


def channel_scales(p, direction, projected):
    on_left = "left_basis" in p.state or ("right_basis" not in p.state and p.value.shape[0] < p.value.shape[1])
    along = {"dim": 0 if on_left else 1, "keepdim": True}
    return direction.norm(**along) / (projected.norm(**along) + 1e-8)


def galore_adamw(u, p, new_basis=svd_basis, carried=None):
    direction, size = direction_and_size(u, p, project(u, p, new_basis, carried))
    step = scaled_up(u, p, direction)
    p.value = p.value - size * (limit(p, step) if p.is_target and u.options.galore_use_nl else step)
    p.decay(u)


def galore_adamw8bit(u, p, new_basis=svd_basis):
    step = torch_step if u.options.bitsandbytes_eps else hugging_face_step
    p.value = p.value - scaled_up(u, p, eight_bit_step(u, p, project(u, p, new_basis), step))
    p.decay(u)


def galore_adafactor(u, p):
    p.decay(u)
    p.value -= scaled_up(u, p, adafactor_step(u, p, project(u, p)))


def fira_adamw(u, p):
    if not p.is_target:
        return hugging_face_adamw(u, p)
    projected = project(u, p)
    direction, size = direction_and_size(u, p, projected)
    residual = (p.gradient - scaled_up(u, p, projected)) * channel_scales(p, direction, projected)
    p.value = p.value - size * (scaled_up(u, p, direction) + (residual if u.options.disable_nl else limit(p, residual)))
    p.decay(u)


def apollo_adamw(u, p):
    if not p.is_target:
        return hugging_face_adamw(u, p)
    o = u.options
    projected = p.gradient if o.proj_type == "full" and o.proj != "svd" else project(u, p, apollo_basis)
    direction, size = direction_and_size(u, p, projected)
    if o.scale_type == "channel":
        step = p.gradient * channel_scales(p, direction, projected)
    else:
        step = p.gradient * direction.norm() / (projected.norm() + 1e-8)
    before, after = (math.sqrt(o.apollo_scale), 1) if o.scale_front else (1, math.sqrt(o.apollo_scale))
    p.value = p.value - size * after * (before * step if o.disable_nl else limit(p, before * step))
    p.decay(u)


def golore_adamw(u, p):
    galore_adamw(u, p, golore_basis, carried="exp_avg")


def golore_adamw8bit(u, p):
    galore_adamw8bit(u, p, golore_basis)


def golore_sgd(u, p):
    projected = project(u, p, golore_basis, carried="momentum_buffer" if is_late(u) else None)
    momentum = p.average("momentum_buffer", 0 if p.count_step() == 1 else 0.9, projected)
    p.value = p.value - u.rate * up(p.state, momentum)


def ldadam(u, p):
    """The formulas are for the left side, so a tall matrix and its state are transposed."""
    if not p.is_target:
        return adamw(u, p)
    o, t, is_tall = u.options, p.state.get("step", 0), p.value.shape[0] > p.value.shape[1]
    side, flip = ("right_basis", torch.t) if is_tall else ("left_basis", lambda x: x)
    a = flip(p.gradient + p.state.get("error", 0))
    if t == 0:
        new, lost = singular_basis("left_basis", a, o.rank if o.opt_rank == -1 else o.opt_rank), 0
    else:
        old, m, v = (flip(p.state[key]) for key in (side, "exp_avg", "exp_avg_sq"))
        b1, b2 = 1 - o.adam_beta1**t, 1 - o.adam_beta2**t
        b = o.ldadam_rho * old @ m / b1 + (1 - o.ldadam_rho) * a
        q, r = torch.linalg.qr(b @ (b.T @ old))
        new = q * r.diagonal().sign()
        change = new.T @ old
        carried = change @ m
        lost = o.adam_beta1 / (1 - o.adam_beta1) * (old @ m - new @ carried)
        v = b2 * (change.square() @ (v / b2 - (m / b1).square()) + (carried / b1).square()).abs()
        p.state |= {"exp_avg": flip(carried), "exp_avg_sq": flip(v)}
    p.state |= {side: flip(new), "error": flip(a - new @ new.T @ a + lost)}
    p.decay(u)
    p.value -= up(p.state, torch_step(u, p, flip(new.T @ a)))
