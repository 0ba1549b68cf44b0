"""The schedules that restarts involve, as multipliers of the rate after `s` finished updates."""

import math


def ratio(a, b):
    return a / max(b, 1)


def multiplier(o, scheduler, cycle, length, s):
    warmup = o.warmup_steps

    def cosine(x, end=length):
        return o.min_lr_ratio + (1 - o.min_lr_ratio) * (1 + math.cos(math.pi * ratio(x - warmup, end - warmup))) / 2

    def base(x):
        return ratio(x, warmup) if x < warmup else cosine(x)

    j = s % cycle
    if scheduler == "cosine":
        if j >= warmup:
            return cosine(j, cycle)
        return 1e-7 if s >= cycle and j < 2 else ratio(j, warmup)
    if scheduler == "cosine_quick_recovery":
        ramp = o.recovery_steps
        return base(s) if j >= ramp else base(s - j + ramp) * (0.001 + 0.999 * j / (ramp - 1) if ramp > 1 else 1)
    assert scheduler == "cosine_restarts"
    if s < warmup:
        return ratio(s, warmup)
    shifted, ramp = s + o.adjust_step, o.restart_warmup_steps
    j = shifted % cycle
    return j / ramp * cosine(shifted - j + ramp) if j < ramp and s >= cycle else cosine(shifted)
