"""Makes things happen to a rank at chosen calls, through tests/preload/rank_faults.c.

Events: `load`, before main; `init`, `finalize` and `abort`, MPI's; any `all_reduce`; that of a unit's `gradient`, from
the head down, on the CPU; that of the `totals` of an update or an evaluation; a read of `data`, or on the first
rank one for `scoring`; an `svd` on the CPU; a file's `sync`; the rename that would `publish` a checkpoint.

Actions: send itself a `signal`; `sleep` some seconds; seem to `last` some seconds, by moving the clock; `hang`; have an
`mpi_error`; `spoil` a read with EIO, or the first gradient or the loss with NaN.
"""

from typing import NamedTuple

from support.programs import BUILD, preloading
from support.small_run import CONFIG

LIBRARY = BUILD / "tests" / "librank_faults.so"
EVERY = -1
UNITS = CONFIG["num_hidden_layers"] + 2


class Fault(NamedTuple):
    rank: int
    event: str
    occurrence: int  # from 1
    action: str
    amount: int = 0


def in_update(update, rank, action, amount=0, unit=0):
    """Of a run's first process on several CPU ranks without sharding. Unit 0 is the head, and 1 the last block."""
    return Fault(rank, "gradient", (update - 1) * UNITS + unit + 1, action, amount)


def with_faults(*faults, before=()):
    """What goes before a program. `before` is another such prefix, which may preload libraries too."""
    rules = " ".join(str(int(word) if isinstance(word, int) else word) for fault in faults for word in fault)
    return [*before, "env", f"LMSUITE_RANK_FAULTS={rules}", *preloading(LIBRARY)]
