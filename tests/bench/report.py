"""Rounds in which the sides take turns, and their figures as a median with its range, beside the targets."""

import operator
from dataclasses import dataclass
from statistics import median

RELATIONS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt, "below": operator.lt}


@dataclass(frozen=True)
class Target:
    relation: str
    bound: float

    def verdict(self, value):
        met = RELATIONS[self.relation](value, self.bound)
        return f"target {self.relation} {self.bound:.3g}: {'met' if met else 'MISSED'}"


def take_turns(sides, round_index):
    """Calls each of a dict's values. Each round starts with another, so that a drifting machine favours none."""
    names = list(sides)
    first = round_index % len(names)
    results = {name: sides[name]() for name in names[first:] + names[:first]}
    return {name: results[name] for name in names}


def figure(value):
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def report(title, rounds, targets):
    """Each round is a dict of figures. `targets` has some of the same keys."""
    print(f"\n{title:<46}{'median':>9}{'lowest':>10}{'highest':>10}")
    for name in rounds[0]:
        middle, lowest, highest = (pick(figures[name] for figures in rounds) for pick in (median, min, max))
        verdict = f"   {targets[name].verdict(middle)}" if name in targets else ""
        print(f"  {name:<44}{figure(middle):>9}{figure(lowest):>10}{figure(highest):>10}{verdict}", flush=True)
