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


def options_for(moment):
    """A save in the background might not have finished by the fault in step 7."""
    return WATCHDOG | {"save_every": 4, "background_save": moment == "background"}


def stop_in(moment, rank):
    """The rank stops amid the gradients of step 7, or in the save of step 8. The first stops just before publishing."""
    if moment == "totals":  # Unlike the gradients' all-reduces, this one is there under any sharding.
        return Fault(rank, "totals", 7, "signal", SIGSTOP)
    if moment == "step":
        return in_step(7, rank, "signal", SIGSTOP, unit=1)
    return Fault(rank, "sync_8", 1, "signal", SIGSTOP) if rank else Fault(0, "publish", 2, "signal", SIGSTOP)


def strike(network, kind, host, log):
    wait_until(lambda: "T" in network.states_of("lm-train", host), log)
    getattr(network, kind)(host)
    if kind == "cut":
        network.signal_all(host, SIGCONT)


def check_cause(log, kind, host, moment, ranks_per_host=1):
    """A host that is cut off from the others still reaches the files here, so its rank answers the roll call."""
    cause = f"rank {HOSTS.index(host)} on {host} is dead, frozen"
    if ranks_per_host > 1:
        cause = f"{ranks_per_host} ranks on {host} are dead, frozen"
    if kind == "cut":
        cause = "every rank is alive and waits, so the network has probably failed"
    reports = re.findall(r"lm-train: (?:error|the watchdog ended the previous job): .*", log)
    assert reports, log
    for report in reports:
        found = re.search(rf"rank \d on (n\d), in (.*?) \d+: waited for ([\d.]+)s in MPI's [^:]*: {cause}", report)
        assert found, log
        is_saving = "save" in found[2]
        assert is_saving == (moment == "save") or moment == "background", log
        assert float(found[3]) <= WATCHDOG["watchdog_slow_timeout" if is_saving else "watchdog_timeout"] + STAGGER
