"""Cuts off, kills or freezes a host of a Network at a chosen call of one of its ranks, which stops itself there."""

import re
from signal import SIGCONT, SIGSTOP

from support.network import HOSTS
from support.rank_faults import Fault, in_step
from support.slurm_cluster import wait_until

KINDS = ("cut", "kill", "freeze")
TIMEOUT = 6
STAGGER = 4  # Ranks after the first wait up to this much longer.
WATCHDOG = {"watchdog_timeout": TIMEOUT, "watchdog_slow_timeout": TIMEOUT + 2, "claim_timeout": 2}


def stop_in(moment, rank):
    """The rank stops amid the gradients of step 7, or in the second save. Each save syncs four times on rank 2."""
    if moment == "step":
        return in_step(7, rank, "signal", SIGSTOP, unit=1)
    return Fault(rank, "sync", 5, "signal", SIGSTOP) if rank else Fault(0, "publish", 2, "signal", SIGSTOP)


def strike(network, kind, host, log):
    wait_until(lambda: "T" in network.states_of("lm-train", host), log)
    getattr(network, kind)(host)
    if kind == "cut":
        network.signal_all(host, SIGCONT)


def check_cause(log, kind, host, moment):
    """A host that is cut off from the others still reaches the files here, so its rank answers the roll call."""
    cause = f"rank {HOSTS.index(host)} on {host} is dead, frozen"
    if kind == "cut":
        cause = "every rank is alive and waits, so the network has probably failed"
    reports = re.findall(r"lm-train: (?:error|the watchdog ended the previous job): .*", log)
    assert reports, log
    for report in reports:
        found = re.search(rf"rank \d on (n\d), in (.*?) \d+: waited for ([\d.]+)s in MPI's [^:]*: {cause}", report)
        assert found and ("save" in found[2]) == (moment == "save"), log
        assert (
            float(found[3]) <= WATCHDOG["watchdog_slow_timeout" if moment == "save" else "watchdog_timeout"] + STAGGER
        )
