"""Makes things happen to a rank at chosen calls, through tests/preload/rank_faults.c.

Events: `load`, before main; `init`, `finalize` and `abort`, MPI's; any `all_reduce`; on the CPU, that of the start-up
`check`, and that of a unit's `gradient`, from the head down; that of the `totals` of an update or an evaluation; a read
of `data`, on the first rank one for `scoring`, and the `next_read` after totals; an `svd` on the CPU, after the check
of a run on several ranks; a file's `sync`, which in the checkpoint of step 8 is also `sync_8`; the rename that would
`publish` a checkpoint; a `thread` that the main one starts after the first totals.

Actions: send itself a `signal`; `sleep` some seconds; seem to `last` some seconds, by moving the clock; `halt_clock`
otherwise; `hang`; make the watchdog `hurry` by a factor; have an `mpi_error`; `borrow` some bytes for a moment; `spoil`
a read with EIO, a thread's start with EAGAIN, the check, a gradient or the loss with NaN, or MPI's start with no
support for threads. `sleep` and `last` write a line to stderr, so that a test can tell when they happened.
"""

from typing import NamedTuple

from support.programs import BUILD, preloading
from support.small_run import CONFIG

LIBRARY = BUILD / "tests" / "librank_faults.so"
EVERY = -1
UNITS = CONFIG["num_hidden_layers"] + 2

# Goes before a rank whose death the launcher must not notice, as srun does not without --kill-on-bad-exit.
UNNOTICED = ["sh", "-c", '"$@"; status=$?; [ $status != 137 ] || exec sleep 600; exit $status', "sh"]


class Fault(NamedTuple):
    rank: int
    event: str
    occurrence: int  # from 1
    action: str
    amount: int = 0


def in_step(update, rank, action, amount=0, unit=0):
    """Of a run's first process on several CPU ranks without sharding. Unit 0 is the head, and 1 the last block."""
    return Fault(rank, "gradient", (update - 1) * UNITS + unit + 1, action, amount)


def errors(log):
    return [line for line in log.splitlines() if ": error: " in line]


def rules_of(*faults):
    return " ".join(str(int(word) if isinstance(word, int) else word) for fault in faults for word in fault)


def with_faults(*faults, before=()):
    """What goes before a program. `before` is another such prefix, which may preload libraries too."""
    return [*before, "env", f"LMSUITE_RANK_FAULTS={rules_of(*faults)}", *preloading(LIBRARY)]


class Injector:
    """Calling it is like `with_faults`, but it also notes which of the faults fire, on any rank."""

    def __init__(self, folder):
        self.folder, self.markers = folder, []

    def __call__(self, *faults, before=()):
        self.fired = fired = self.folder / str(len(self.markers))
        fired.mkdir()
        self.markers += [(fault, fired / str(index)) for index, fault in enumerate(faults)]
        return with_faults(*faults, before=[*before, "env", f"LMSUITE_FIRED_FAULTS={fired}"])

    def never_fired(self):
        return [fault for fault, marker in self.markers if not marker.exists()]
