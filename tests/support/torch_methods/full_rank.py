"""The rules that project nothing."""

import math

from support.torch_methods.moments import adafactor_step, eight_bit_step, hugging_face_step, torch_step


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


def sgd(u, p):
    p.count_step()
    step = p.gradient + u.options.weight_decay * p.value
    if u.options.beta1:
        step = p.state["momentum_buffer"] = u.options.beta1 * p.state.get("momentum_buffer", 0) + step
    p.value = p.value - u.rate * step


def muon(u, p):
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
    p.value -= rate * size * (x.T if rows > columns else x)
