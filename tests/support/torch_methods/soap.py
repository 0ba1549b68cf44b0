"""SOAP, with lm-train's completion of a basis. A refresh begins the step after the one that the authors' ends."""

import math

import torch

from support.torch_methods.bases import SIDES, down, gaussian_basis, singular_basis, up
from support.torch_methods.moments import adam_moments

GRAMS = {"left_basis": "left_gram", "right_basis": "right_gram"}


def as_columns(side, vectors):
    return vectors if side == "left_basis" else vectors.T


def orthonormal(columns):
    q, r = torch.linalg.qr(columns)
    return q * torch.where(r.diagonal() < 0, -1, 1)


def completed(u, p, side, columns, negligible):
    draws = gaussian_basis(side, p.gradient, len(columns), u.options.seed, p.name, u.number)
    return as_columns(side, orthonormal(torch.where(negligible, as_columns(side, draws), columns)))


def first_basis(u, p, side, length):
    values = torch.linalg.svdvals(p.gradient)
    padding = (0, length - len(values))
    columns = torch.nn.functional.pad(as_columns(side, singular_basis(side, p.gradient, len(values))), padding)
    return completed(u, p, side, columns, torch.nn.functional.pad(values, padding) < 1e-4 * values.max())


def undetermined(values):
    """Without a null space of two dimensions, the refresh is the authors' own."""
    return (values < 1e-5 * values.max()) & ((values < 1e-6 * values.max()).sum() >= 2)


def next_basis(u, p, side):
    """Sorts the second moment too."""
    columns = as_columns(side, p.state[side])
    power = p.state[GRAMS[side]] @ columns
    values = (columns * power).sum(0)
    order = values.masked_fill(undetermined(values), 0).argsort(descending=True, stable=True)
    p.state["exp_avg_sq"] = p.state["exp_avg_sq"].index_select(SIDES.index(side), order)
    residuals = torch.linalg.qr(power[:, order]).R.diagonal().abs()
    return completed(u, p, side, power[:, order], undetermined(residuals))


def soap(u, p):
    o, t, g = u.options, p.count_step() - 1, p.gradient
    lengths = zip(SIDES, g.shape, strict=True) if g.dim() == 2 else []
    sides = {side: length for side, length in lengths if length <= o.max_precond_dim}
    if t == 0:
        p.state |= {side: first_basis(u, p, side, length) for side, length in sides.items()}
    elif t > 1 and (t - 1) % o.precondition_frequency == 0:
        momentum = up(p.state, p.state["exp_avg"])
        p.state |= {side: next_basis(u, p, side) for side in sides}
        p.state["exp_avg"] = down(p.state, momentum)
    for side in sides:
        gram = g @ g.T if side == "left_basis" else g.T @ g
        p.average(GRAMS[side], o.shampoo_beta if o.shampoo_beta >= 0 else o.adam_beta2, gram)
    if t > 0:
        first, second = adam_moments(u, p, down(p.state, g), o.adam_beta1)
        size = u.rate * math.sqrt(1 - o.adam_beta2**t) / (1 - o.adam_beta1**t)
        p.value = p.value - size * up(p.state, first / (second.sqrt() + (o.adam_eps or 1e-8)))
        p.decay(u)
