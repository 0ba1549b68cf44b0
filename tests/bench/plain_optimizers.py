"""Plain PyTorch steps of the optimizers that neither torch.optim nor a released package has, at their defaults.

Each is written as its authors write theirs: one tensor at a time, and in place wherever an operation allows. A step
takes the weight, its gradient, its state, the step's number and the learning rate."""

import math

import torch


def zeros(state, name, like):
    if name not in state:
        state[name] = torch.zeros_like(like)
    return state[name]


def second_moment(state, g, beta2=0.999):
    return zeros(state, "v", g).mul_(beta2).addcmul_(g, g, value=1 - beta2)


def lion(w, g, state, _t, lr):
    m = zeros(state, "m", g)
    w.add_(m.lerp(g, 0.1).sign_(), alpha=-lr)
    m.lerp_(g, 0.01)


def cautious_adamw(w, g, state, t, lr):
    m, root = zeros(state, "m", g).lerp_(g, 0.1), second_moment(state, g).sqrt().add_(1e-6)
    mask = (m * g > 0).to(g.dtype)
    mask.div_(mask.mean().clamp_(min=1e-3))
    w.addcdiv_(mask.mul_(m), root, value=-lr * math.sqrt(1 - 0.999**t) / (1 - 0.9**t))


def ademamix(w, g, state, t, lr):
    m, slow = zeros(state, "m", g).lerp_(g, 0.1), zeros(state, "slow", g).lerp_(g, 1e-4)
    root = second_moment(state, g).sqrt().div_(math.sqrt(1 - 0.999**t)).add_(1e-8)
    w.addcdiv_(m.div(1 - 0.9**t).add_(slow, alpha=2), root, value=-lr)


def came(w, g, state, _t, lr):
    def inverse_root(name, squares, beta):
        if g.dim() == 1:
            return zeros(state, name, g).lerp_(squares, 1 - beta).rsqrt()
        rows = zeros(state, f"{name} rows", g[:, 0]).lerp_(squares.mean(1), 1 - beta)
        columns = zeros(state, f"{name} columns", g[0]).lerp_(squares.mean(0), 1 - beta)
        return (rows / rows.mean()).rsqrt_().outer(columns.rsqrt())

    u = inverse_root("gradient", g.square().add_(1e-30), 0.999).mul_(g)
    u.div_((u.norm() / math.sqrt(u.numel())).clamp_(min=1))
    step = zeros(state, "m", g).lerp_(u, 0.1)
    if g.dim() == 2:
        step = inverse_root("residual", u.sub_(step).square_().add_(1e-16), 0.9999).mul_(step)
    w.add_(step, alpha=-lr)


def schedule_free_adamw(w, g, state, t, lr):
    if t == 1:
        state["z"] = w.clone()
    direction = g / second_moment(state, g).div(1 - 0.999**t).sqrt_().add_(1e-8)
    w.lerp_(state["z"], 1 / t).add_(direction, alpha=-lr * (1 - 0.9 * (1 - 1 / t)))
    state["z"].add_(direction, alpha=-lr)


STEPS = {step.__name__: step for step in (lion, cautious_adamw, ademamix, came, schedule_free_adamw)}


class PlainOptimizer:
    def __init__(self, model, flags):
        self.take_step, self.lr, self.t = STEPS[flags["optimizer"]], flags["lr"], 0
        self.states = {weight: {} for weight in model.parameters()}

    @torch.no_grad()
    def step(self):
        self.t += 1
        for weight, state in self.states.items():
            self.take_step(weight, weight.grad, state, self.t, self.lr)
