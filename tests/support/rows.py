"""The three layouts, from their definitions. A row is a list of sequences; a sequence of n ids has n - 1 targets.

The reference tests build their batches from these, so they share no code with the programs.
"""

from bisect import bisect_left, bisect_right
from itertools import accumulate, chain, pairwise


def pad_rows(documents, length):
    return [[document[:-1][: length - 1] + document[-1:]] for document in documents]


def stream_rows(documents, length):
    tokens = list(chain.from_iterable(documents))
    return [[tokens[start : start + length + 1]] for start in range(0, len(tokens) - length, length)]


def pack_rows(documents, length):
    tokens = list(chain.from_iterable(documents))
    boundaries = list(accumulate(map(len, documents)))
    rows = []
    for start in range(0, len(tokens) - length, length):
        end = start + length + 1
        cuts = [start, *boundaries[bisect_right(boundaries, start) : bisect_left(boundaries, end)], end]
        rows.append([tokens[first:last] for first, last in pairwise(cuts)])
    return rows


def make_rows(documents, layout, length):
    return {"pad": pad_rows, "pack": pack_rows, "stream": stream_rows}[layout](documents, length)


def sequences_of(rows):
    """Those that have a target."""
    return [sequence for row in rows for sequence in row if len(sequence) > 1]


def count_targets(rows):
    return sum(len(sequence) - 1 for sequence in sequences_of(rows))


def count_tokens(rows, layout, length):
    """As tokens_seen counts them."""
    return sum(len(row[0]) for row in rows) if layout == "pad" else len(rows) * length


def leading_rows(rows, targets):
    """The fewest that hold this many targets, as lm-eval chooses them."""
    totals = list(accumulate(count_targets([row]) for row in rows))
    return rows[: bisect_left(totals, targets) + 1]
