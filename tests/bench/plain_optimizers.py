"""Plain PyTorch steps of the optimizers that neither torch.optim nor a released package has, at their defaults.

Each is written as its authors write theirs: one tensor at a time, and in place wherever an operation allows. A step
takes the weight, its gradient, its state, the step's number and the learning rate. The state starts with the
tensor's name, the model's head_dim and the rank."""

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


def adam(w, g, state, t, lr, beta1=0.9, beta2=0.999):
    root = second_moment(state, g, beta2).sqrt().div_(math.sqrt(1 - beta2**t)).add_(1e-8)
    w.addcdiv_(zeros(state, "m", g).lerp_(g, 1 - beta1), root, value=-lr / (1 - beta1**t))


def is_target(state):
    return state["name"].endswith("_proj.weight")


def adam_mini(w, g, state, t, lr):
    by_heads = state["name"].endswith(("q_proj.weight", "k_proj.weight"))
    w, g = (x.view(-1, g.shape[-1] * (state["head_dim"] if by_heads else 1)) for x in (w, g))
    v = zeros(state, "v", g[:, :1]).lerp_(g.square().mean(1, keepdim=True), 0.001)
    root = v.sqrt().div_(math.sqrt(1 - 0.999**t)).add_(1e-8)
    w.addcdiv_(zeros(state, "m", g).lerp_(g, 0.1), root, value=-lr / (1 - 0.9**t))


def mars(w, g, state, t, lr):
    if g.dim() == 1:
        return adam(w, g, state, t, 3e-3, 0.9, 0.95)
    corrected = (g - zeros(state, "last", g)).mul_(0.475).add_(g)
    state["last"].copy_(g)
    adam(w, corrected.div_(corrected.norm().clamp_(min=1)), state, t, lr, 0.95, 0.99)


def scale(w, g, state, t, lr):
    if g.dim() == 1:
        return adam(w, g, state, t, 0.02)
    x = zeros(state, "m", g).lerp_(g, 0.1) if "lm_head" in state["name"] else g
    rms = x.square().mean(0 if "embed_tokens" in state["name"] else 1, keepdim=True).sqrt_()
    w.addcdiv_(x, rms.clamp_(min=1e-8), value=-lr)


def normuon(w, g, state, t, lr):
    if not is_target(state):
        return adam(w, g, state, t, lr, beta2=0.95)
    x, is_tall = g.lerp(zeros(state, "m", g).lerp_(g, 0.05), 0.95), len(g) > len(g.T)
    x = (x.T if is_tall else x).div_(x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    x, norm = x.T if is_tall else x, x.norm()
    x.div_(zeros(state, "v", x[:, :1]).lerp_(x.square().mean(1, keepdim=True), 0.05).sqrt().add_(1e-10))
    w.add_(x.mul_(norm / (x.norm() + 1e-10)), alpha=-0.02 * math.sqrt(max(1, len(g) / len(g.T))))


def ldadam(w, g, state, t, lr, beta1=0.908, beta2=0.99, rho=0.908):
    if not is_target(state):
        return adam(w, g, state, t, lr, beta1, beta2)
    a = zeros(state, "error", g).add_(g)
    w, a = (w.T, a.T) if len(g) > len(g.T) else (w, a)
    if t == 1:
        new = torch.linalg.svd(a, full_matrices=False).U[:, : state["rank"]]
    else:
        old, m, v, b1, b2 = state["basis"], state["m"], state["v"], 1 - beta1 ** (t - 1), 1 - beta2 ** (t - 1)
        b = a.addmm(old, m, beta=1 - rho, alpha=rho / b1)
        new = torch.linalg.qr(b @ (b.T @ old)).Q
        change = new.T @ old
        state["m"] = change @ m
        state["v"] = (change.square() @ (v - b2 / b1**2 * m.square())).add_(b2 / b1**2 * state["m"].square()).abs_()
    reduced, state["basis"] = new.T @ a, new
    a.addmm_(new, reduced, alpha=-1)
    if t > 1:
        a.addmm_(old, m, alpha=beta1 / (1 - beta1)).addmm_(new, state["m"], alpha=-beta1 / (1 - beta1))
    step = torch.zeros_like(reduced)
    adam(step, reduced, state, t, lr, beta1, beta2)
    w.addmm_(new, step)


def soap(w, g, state, t, lr):
    """The period is the benchmark's, which puts a refresh in step 7. Unlike the authors, it rotates m only then."""
    sides = [side for side in range(2) if g.dim() == 2 and g.shape[side] <= 10000]

    def rotated(x, back=False):
        for side in sides:
            basis = state["basis", side].T if back else state["basis", side]
            x = basis.T @ x if side == 0 else x @ basis
        return x

    if t > 2 and (t - 2) % 5 == 0:
        momentum = rotated(state["m"], back=True)
        for side in sides:
            power = state["gram", side] @ state["basis", side]
            order = (state["basis", side] * power).sum(0).argsort(descending=True)
            state["v"], state["basis", side] = state["v"].index_select(side, order), torch.linalg.qr(power[:, order]).Q
        state["m"] = rotated(momentum)
    for side in sides:
        x = g if side == 0 else g.T
        if t == 1:
            state["gram", side] = 0.05 * x @ x.T
            state["basis", side] = torch.linalg.eigh(state["gram", side]).eigenvectors.flip(1)
        else:
            state["gram", side].addmm_(x, x.T, beta=0.95, alpha=0.05)
    if t > 1:
        g = rotated(g)
        direction = zeros(state, "m", g).lerp_(g, 0.05) / second_moment(state, g, 0.95).sqrt().add_(1e-8)
        w.add_(rotated(direction, back=True), alpha=-lr / math.sqrt(1 - 0.95 ** (t - 1)))


STEPS = {step.__name__: step for step in (lion, cautious_adamw, ademamix, came, schedule_free_adamw)}
STEPS |= {step.__name__: step for step in (adam_mini, mars, scale, normuon, ldadam, soap)}


class PlainOptimizer:
    def __init__(self, model, flags):
        self.take_step, self.lr, self.t = STEPS[flags["optimizer"]], flags["lr"], 0
        sizes = {"head_dim": model.config.head_dim, "rank": flags["rank"]}
        self.states = {weight: {"name": name} | sizes for name, weight in model.named_parameters()}

    @torch.no_grad()
    def step(self):
        self.t += 1
        for weight, state in self.states.items():
            self.take_step(weight, weight.grad, state, self.t, self.lr)
