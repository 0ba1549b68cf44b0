"""Projections. A parameter's state holds `left_basis` [m, r], `right_basis` [r, n], both or neither."""

import torch

from support import draws

SIDES = ["left_basis", "right_basis"]


def sides(proj_type, shape):
    left, right = [SIDES[0]], [SIDES[1]]
    standard, reverse = (right, left) if shape[0] >= shape[1] else (left, right)
    return {"std": standard, "reverse_std": reverse, "left": left, "right": right, "full": SIDES}[proj_type]


def signs(columns):
    """Those that make each column's largest entry positive."""
    return columns.gather(0, columns.abs().argmax(0, keepdim=True)).sign()


def singular_basis(side, gradient, rank):
    vectors = torch.linalg.svd(gradient if side == "left_basis" else gradient.T, full_matrices=False).U[:, :rank]
    vectors = vectors * signs(vectors)
    return vectors if side == "left_basis" else vectors.T


def gaussian_basis(side, gradient, rank, seed, name, update_number):
    key = draws.bits(draws.bits(draws.named_key(seed, draws.BASIS, name), update_number), SIDES.index(side))
    shape = (gradient.shape[0], rank) if side == "left_basis" else (rank, gradient.shape[1])
    return torch.from_numpy(draws.normal(key, shape)).to(gradient.dtype)


def polar_factor(matrix):
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right


def down(bases, x):
    x = bases["left_basis"].T @ x if "left_basis" in bases else x
    return x @ bases["right_basis"].T if "right_basis" in bases else x


def up(bases, x):
    x = bases["left_basis"] @ x if "left_basis" in bases else x
    return x @ bases["right_basis"] if "right_basis" in bases else x
