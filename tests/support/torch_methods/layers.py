"""A projection of a block in each of its forms, and the changes that the forms make between updates."""

import math

import torch

from support import draws
from support.torch_methods.bases import down, sides, up
from support.torch_methods.moments import direction_and_size
from support.torch_methods.projecting import golore_basis


class Layer:
    """A part that the form lacks is None."""

    def __init__(self, options, name, parameters):
        self.options, self.name = options, name
        parts = ["weight", "lora_A", "lora_B", "sparse_value", "sparse_index", "scaling"]
        self.w, self.a, self.b, self.sparse, self.index, self.z = (parameters.get(f"{name}.{part}") for part in parts)
        for target in [self.w] if not self.a else [self.a] if self.sparse else [self.a, self.b]:
            target.is_target = options.peft_model != "golore"

    def frozen(self):
        if self.options.peft_model == "golore":
            return [self.w, self.basis_and_factor()[0]]
        return [self.w, self.index, self.a if self.options.random_subspace else None] if self.a else []

    def scale(self):
        o = self.options
        if o.peft_model == "golore":
            return -1
        if o.train_scaling:
            return self.z.value.tanh()
        return (o.lora_alpha or (o.rank if o.optimizer == "loro_optimizer" else 32)) / o.rank

    def dense(self):
        weight = self.w.value if self.w else 0
        if self.a:
            weight = weight + self.scale() * self.b.value @ self.a.value
        if self.sparse:
            weight = weight.flatten().index_add(0, self.index.value.long(), self.sparse.value).view(weight.shape)
        return weight

    def merge(self, u):
        self.w.value = self.dense()
        key = draws.bits(draws.named_key(self.options.seed, draws.NEW_FACTOR, self.a.name), u.number)
        bound = 1 / math.sqrt(self.a.value.shape[1])
        self.a.value = torch.from_numpy(draws.uniform(key, self.a.value.shape, -bound, bound)).to(self.w.value.dtype)
        self.b.value = torch.zeros_like(self.b.value)
        if self.z:
            self.z.value = torch.ones_like(self.z.value)

    def refactorise(self, product):
        rank = self.options.rank
        left, values, right = torch.linalg.svd(product, full_matrices=False)
        roots = values[:rank].sqrt()
        self.b.value, self.a.value = left[:, :rank] * roots, roots[:, None] * right[:rank]

    def loro_step(self, u, exact, hidden_size):
        """The exact step forms the m x n matrix of which the method's 2r x 2r one is the core."""
        (step_a, size), (step_b, _) = (direction_and_size(u, p, p.gradient) for p in (self.a, self.b))
        if not exact:
            for p, step in ((self.a, step_a), (self.b, step_b)):
                p.value = p.value - size * self.options.rank / hidden_size * step
                p.decay(u, size)
            return
        (q_b, r_b), (q_a, r_a) = torch.linalg.qr(self.b.value), torch.linalg.qr(self.a.value.T)
        z_b, z_a = step_b @ r_a.inverse(), step_a.T @ r_b.inverse()
        tangent = q_b @ z_a.T + (z_b - q_b @ q_b.T @ z_b) @ q_a.T
        self.refactorise(self.b.value @ self.a.value - size * tangent)

    def basis_and_factor(self):
        """Of GoLore's layer."""
        rows, columns = self.w.value.shape
        return (self.a, self.b) if rows >= columns else (self.b, self.a)

    def renew_basis(self, u):
        """GoLore's refresh, from the gradient of W."""
        (side,) = sides("std", self.w.value.shape)
        basis, factor = self.basis_and_factor()
        self.w.value = self.dense()
        old, new = {side: basis.value}, {side: golore_basis(u, self.w, side, min(basis.value.shape))}
        if self.options.optimizer == "golore_adamw" and "exp_avg" in factor.state:
            factor.state["exp_avg"] = down(new, up(old, factor.state["exp_avg"]))
        basis.value, factor.value, factor.gradient = new[side], 0 * factor.value, -down(new, self.w.gradient)


def prune(u, p):
    """ReLoRA's reset of one parameter's moments."""
    o = u.options
    if not (o.optimizer_random_pruning or o.optimizer_magnitude_pruning):
        p.state.pop("last_grad", None)
    for key in p.state.keys() & {"exp_avg", "exp_avg_sq"}:
        moment = p.state.pop(key)
        p.state.pop(f"{key}_scales", None)
        if o.optimizer_random_pruning:
            stream = draws.bits(draws.named_key(o.seed, draws.PRUNING, p.name), u.number)
            p.state[key] = moment * torch.from_numpy(draws.uniform(stream, moment.shape) > o.optimizer_random_pruning)
        elif o.optimizer_magnitude_pruning:
            p.state[key] = moment * (moment.abs() > moment.abs().quantile(o.optimizer_magnitude_pruning))
