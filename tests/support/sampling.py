"""Fixed samples of a matrix of cases. Under scripts/test.sh --full, each gives the whole."""

from itertools import cycle, permutations, product

import pytest

from support.programs import FULL


def sample(cases, every, first=0):
    return list(cases) if FULL else list(cases)[first::every]


def quick_if(is_quick, *values):
    """A case for parametrize, which scripts/test.sh --quick runs too if `is_quick`."""
    return pytest.param(*values, marks=[pytest.mark.quick] if is_quick else [])


def in_turn(names, *choices):
    """Each name with one of the choices."""
    return list(product(names, choices) if FULL else zip(names, cycle(choices)))


def pairwise(names, firsts, seconds):
    """Triples in which every two values meet. `firsts` and `seconds` are equally long."""
    if FULL:
        return list(product(names, firsts, seconds))
    orders = zip(names, cycle(permutations(seconds)))
    return [(name, *pair) for name, order in orders for pair in zip(firsts, order, strict=True)]
