"""The rules that project nothing."""

import math

from support.torch_methods.moments import (
    adafactor_step,
    direction_and_size,
    eight_bit_step,
    hugging_face_step,
    torch_step,
)


def adamw(u, p):
    p.decay(u)
    p.value -= torch_step(u, p, p.gradient)


def adam(u, p):
    p.value = p.value - torch_step(u, p, p.gradient + u.options.weight_decay * p.value)


def hugging_face_adamw(u, p):
    p.value = p.value - hugging_face_step(u, p, p.gradient)
    p.decay(u)


def adam8bit(u, p):
    p.value = p.value - eight_bit_step(u, p, p.gradient)
    p.decay(u)


def adafactor(u, p):
    p.decay(u)
    p.value -= adafactor_step(u, p, p.gradient)


def lion(u, p):
    o, momentum = u.options, p.state.get("exp_avg", 0)
    p.count_step()
    p.decay(u)
    p.value -= u.rate * (o.adam_beta1 * momentum + (1 - o.adam_beta1) * p.gradient).sign()
    p.average("exp_avg", o.adam_beta2, p.gradient)


def cautious_adamw(u, p):
    direction, size = direction_and_size(u, p, p.gradient)
    mask = (p.state["exp_avg"] * p.gradient > 0).double()
    p.decay(u)
    p.value -= size * direction * mask / mask.mean().clamp(min=1e-3)


def ademamix(u, p):
    o, t, g = u.options, p.count_step(), p.gradient
    alpha, beta3 = o.ademamix_alpha * min(1, t / max(1, o.ademamix_alpha_warmup)), o.ademamix_beta3
    if t < o.ademamix_beta3_warmup:
        first, last = (math.log(0.5) / math.log(beta + 1e-8) for beta in (o.adam_beta1, beta3))
        beta3 = 0.5 ** (1 / (first + t / o.ademamix_beta3_warmup * (last - first)))
    fast = p.average("exp_avg", o.adam_beta1, g) / (1 - o.adam_beta1**t) if o.adam_beta1 else g
    root = (p.average("exp_avg_sq", o.adam_beta2, g**2) / (1 - o.adam_beta2**t)).sqrt()
    p.decay(u)
    p.value -= u.rate * (fast + alpha * p.average("exp_avg_slow", beta3, g)) / (root + (o.adam_eps or 1e-8))


def came(u, p):
    o, is_matrix = u.options, p.gradient.dim() == 2

    def root_of(key, keep, squares):
        if not is_matrix:
            return p.average(key, keep, squares).sqrt()
        rows, columns = p.average(f"{key}_row", keep, squares.mean(1)), p.average(f"{key}_col", keep, squares.mean(0))
        return (rows / rows.mean()).outer(columns).sqrt()

    p.count_step()
    update = p.gradient / root_of("exp_avg_sq", o.adam_beta2, p.gradient**2 + 1e-30)
    update = update / update.square().mean().sqrt().clamp(min=1)
    step = p.average("exp_avg", o.adam_beta1, update)
    if is_matrix:
        step = step / root_of("exp_avg_res", o.came_beta3, (update - step) ** 2 + o.came_eps)
    p.decay(u)
    p.value -= u.rate * step


def sgd(u, p):
    p.count_step()
    step = p.gradient + u.options.weight_decay * p.value
    if u.options.beta1:
        step = p.state["momentum_buffer"] = u.options.beta1 * p.state.get("momentum_buffer", 0) + step
    p.value = p.value - u.rate * step


def muon(u, p, reshape=lambda u, p, x: x):
    if not p.is_target:
        return adamw(u, p)
    p.count_step()
    o, (rows, columns) = u.options, p.value.shape
    x = p.average("momentum_buffer", o.muon_momentum, p.gradient)
    x = p.gradient.lerp(x, o.muon_momentum) if o.muon_nesterov else x
    x = (x.T if rows > columns else x) / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    rate = u.rate * o.muon_lr / o.lr
    size = math.sqrt(max(1, rows / columns)) if o.muon_scaling == "original" else 0.2 * math.sqrt(max(rows, columns))
    p.decay(u, rate)
    p.value -= rate * size * reshape(u, p, x.T if rows > columns else x)


def even_rows(u, p, x):
    mean_squares = p.average("exp_avg_sq_row", u.options.normuon_beta2, x.square().mean(1))
    y = x / (mean_squares.sqrt()[:, None] + 1e-10)
    return y * x.norm() / (y.norm() + 1e-10)


def normuon(u, p):
    muon(u, p, even_rows)
