"""Cuts the emulator's trace of lm-train into steps, with no knowledge of any kernel's name."""

LAUNCHES = ("launch", "matmul", "copy", "fill")  # each of these events costs the host one launch


def startup_check(events):
    """The events up to the start-up check's last release of memory, after which the run's own is allocated."""
    start = events[: len(events) - len(after_start(events))]
    return start[: max(index for index, event in enumerate(start) if event["event"] == "free") + 1]


def after_start(events):
    """The events after the last allocation, which leaves out the start-up check."""
    return events[max(index for index, event in enumerate(events) if event["event"] == "allocate") + 1 :]


def steps(events):
    """The events between two waits for the loss: one step's optimizer, and then the next step's passes.

    A run of n steps has n - 1 of these, if it is on one rank, waits once a step, and saves only at its end.
    """
    parts = [[]]
    for event in after_start(events):
        parts[-1].append(event)
        if event["event"] == "wait":
            parts.append([])
    return [part for part in parts if any(event["event"] == "matmul" for event in part)][1:]


def launches(events):
    return sum(event["event"] in LAUNCHES for event in events)
