"""SPAM and Stable-SPAM. SPAM's moments are dense here, and zero outside the boolean `mask`."""

import math

import torch

from support import draws
from support.torch_methods.moments import hugging_face_step, torch_step

GRACE = 20


def mask_of(places, like):
    mask = torch.zeros(like.numel(), dtype=torch.bool)
    mask[torch.as_tensor(places).long()] = True
    return mask.view(like.shape)


def clear_moments(p):
    p.state["exp_avg"] = p.state["exp_avg_sq"] = torch.zeros_like(p.value)


def spam_adamw(u, p):
    o, t = u.options, p.state.get("step", 0) + 1
    phase, size = t % o.update_gap, p.value.numel()
    if phase == 0 or t == 1:
        clear_moments(p)
        if p.is_target and o.density < 1:
            key = draws.bits(draws.named_key(o.seed, draws.SUPPORT, p.name), u.number)
            if phase == 0:
                p.state["mask"] = mask_of(draws.support_of_density(key, size, o.density), p.value)
            else:
                p.state["mask"] = mask_of(draws.support_of_size(key, size, math.floor(o.density * size)), p.value)

    gradient = p.gradient * p.state.get("mask", 1)
    if o.threshold and phase >= GRACE:
        bound = (o.threshold * p.state["exp_avg_sq"]).sqrt()
        gradient = gradient.clamp(-bound, bound)
    in_ramp = t >= o.update_gap and phase < o.warmup_epoch
    ramp = 1 - 0.99 * (1 + math.cos(math.pi * phase / (o.warmup_epoch + 1))) / 2 if in_ramp else 1
    p.value = p.value - ramp * hugging_face_step(u, p, gradient)
    if not p.is_target:
        p.decay(u)


def stable_spam_adamw(u, p):
    o, t = u.options, p.state.get("step", 0) + 1
    fading = o.eta + (1 - o.eta) * (1 + math.cos(math.pi * u.number / (o.total_T + 1))) / 2

    def corrected_average(key, keep, sample):
        return p.average(key, keep, sample) / (1 - keep**t)

    peak = p.gradient.abs().max()
    usual_peak = corrected_average("mean_largest", o.gamma3, peak)
    gradient = torch.where(p.gradient.abs() > usual_peak, p.gradient * usual_peak / peak, p.gradient)
    norm = gradient.norm()
    first = corrected_average("mean_norm", (o.adam_beta1 if o.gamma1 == -1 else o.gamma1) * fading, norm)
    second = corrected_average("mean_square_norm", o.gamma2, norm**2)
    if norm > 0:
        gradient = gradient / norm * first / (second.sqrt() + (o.adam_eps or 1e-8))

    resets = o.update_gap and u.number % o.update_gap == 0
    if resets:
        p.state["step"] = 0
    p.decay(u)
    p.value -= torch_step(u, p, gradient, o.adam_beta1 * fading)
    if resets:
        clear_moments(p)
