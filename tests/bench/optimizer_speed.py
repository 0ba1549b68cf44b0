"""Times each optimizer's step and its refresh alone, in fp32, on random gradients.

Many methods stand beside their PyTorch forms, and every method beside its floor: the longer of moving its
tensors once, at the best bandwidth that any step reached, and its products, at the machine's rate. Each ratio is taken
within a round.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from bench.common import CONSTANT_RATE, install_peers, positive
from bench.report import take_turns
from support.programs import ROOT, run

GAP = 6  # updates 2 to 5 are plain steps, and the second refresh is at update 6 or 7
TARGET = 0.5
PEER_PACKAGES = ["galore-torch==1.0", "apollo-torch==1.0.3"]

PROJECTED = {"update_proj_gap": GAP}
GALORE = {**PROJECTED, "galore_scale": 0.25}
VARIANTS = {
    "galore_adamw": {"galore_adamw": GALORE, "galore_adamw, randomized": {**GALORE, "svd_method": "randomized"}},
    "apollo_adamw": {
        "apollo_adamw": {**PROJECTED, "scale_type": "channel", "apollo_scale": 1},
        "apollo_adamw, Mini": {**PROJECTED, "scale_type": "tensor", "apollo_scale": 128, "rank": 1},
    },
    "spam_adamw": {"spam_adamw": {"update_gap": GAP}, "spam_adamw, density 0.25": {"update_gap": GAP, "density": 0.25}},
    "golore_adamw": {"golore_adamw": {**PROJECTED, "rand_ratio": 1}, "golore_adamw, random": PROJECTED},
    "loro_optimizer": {"loro_optimizer": {"peft_model": "low-rank", "loro_period": GAP}},
    "soap": {"soap": {"precondition_frequency": GAP - 1}},
}
PLAIN = {"lion", "cautious_adamw", "ademamix", "came", "schedule_free_adamw"}  # plain_optimizers.py has these.
PLAIN |= {"adam_mini", "mars", "scale", "normuon", "ldadam", "soap"}
WITH_PEER = {"adamw", "galore_adamw", "apollo_adamw", "apollo_adamw, Mini", *PLAIN}


def all_cases():
    """Every registered optimizer, by the name that the report gives it."""
    methods = map(json.loads, run("lm-train", "--list_methods").stdout.splitlines())
    names = [m["name"] for m in methods if m["kind"] == "optimizer" and not m["name"].endswith("_per_layer")]
    variants = {name: VARIANTS.get(name, {name: PROJECTED}) for name in names}
    return {title: {"optimizer": name, **flags} for name in names for title, flags in variants[name].items()}


def time_ours(flags):
    result = json.loads(run("optimizer_speed", *(f"--{k}={v}" for k, v in (flags | CONSTANT_RATE).items())).stdout)
    plain = result["updates"][1 : GAP - 1]
    return {
        "step": median(update["seconds"] for update in plain),
        "refresh": sum(update["refresh_seconds"] for update in result["updates"][1:]),
        "GB": result["least_bytes"] / 1e9,
        "GFLOP": plain[0]["flops"] / 1e9,
    }


def time_peer(flags):
    is_packaged = flags["optimizer"] not in {"adamw", *PLAIN}
    peers = str(install_peers("optimizers", PEER_PACKAGES, "--no-deps")) if is_packaged else None
    job = {"flags": flags, "peers": peers}
    script = Path(__file__).with_name("pytorch_optimizers.py")
    seconds = json.loads(subprocess.check_output([sys.executable, script, json.dumps(job)]))
    step = median(seconds[1 : GAP - 1])
    return {"peer step": step, "peer refresh": seconds[GAP] - step}


def one_round(title, flags, index):
    sides = {"ours": lambda: time_ours(flags), "theirs": lambda: time_peer(flags) if title in WITH_PEER else {}}
    ours, theirs = take_turns(sides, index).values()
    return ours | theirs


def add_floors(cases, gflops):
    bandwidth = max(figures["GB"] / figures["step"] for figures in cases)
    for figures in cases:
        figures["over floor"] = figures["step"] / max(figures["GB"] / bandwidth, figures["GFLOP"] / gflops)
    return bandwidth


def report_peers(rounds):
    print(f"\n{'':<28}{'ours, ms':>10}{'PyTorch, ms':>13}{'ratio':>8}{'lowest':>8}{'highest':>9}")
    compared = [(title, "step") for title in rounds if title in WITH_PEER]
    for title, part in compared + [("galore_adamw", "refresh")] * ("galore_adamw" in rounds):
        ours, theirs = ([figures[key] for figures in rounds[title]] for key in (part, f"peer {part}"))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(
            f"{f'{title}, {part}':<28}{1e3 * median(ours):>10.1f}{1e3 * median(theirs):>13.1f}{median(ratios):>8.2f}"
            f"{min(ratios):>8.2f}{max(ratios):>9.2f}   target at most {TARGET}: "
            f"{'met' if 0 < median(ratios) <= TARGET else 'MISSED'}"
        )


def report_floors(rounds):
    print(f"\n{'':<28}{'step, ms':>10}{'GB':>7}{'GFLOP':>8}{'over floor':>12}{'refresh, ms':>13}")
    for title, measured in rounds.items():
        middle = {key: median(figures[key] for figures in measured) for key in measured[0]}
        print(
            f"{title:<28}{1e3 * middle['step']:>10.1f}{middle['GB']:>7.2f}{middle['GFLOP']:>8.1f}"
            f"{middle['over floor']:>12.2f}{1e3 * middle['refresh']:>13.0f}"
        )


def parse_options(cases):
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh optimizers", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model_config", default=str(ROOT / "configs/llama_60m.json"), help="the model")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="for each side")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="for each side")
    add("--rank", type=positive, default=128, help="of projections and factors")
    add("--rounds", type=positive, default=3, help="runs of each side")
    add("--gflops", type=positive, help="the rate of fp32 matmuls; it is measured on a CPU, and needed for a GPU")
    add("--only", nargs="+", choices=cases, default=list(cases), metavar="NAME", help="those to measure beside adamw")
    options = parser.parse_args()
    if options.device == "cuda" and not options.gflops:
        parser.error("--device cuda needs --gflops")
    return options


def main():
    cases = all_cases()
    options = parse_options(cases)
    shared = {name: getattr(options, name) for name in ("model_config", "device", "threads", "rank")}
    shared |= {"dtype": "float32", "lr": 1e-3, "weight_decay": 0, "num_training_steps": GAP + 1}
    print(f"{Path(options.model_config).stem}, fp32, rank {options.rank}, {options.device}, {options.threads} threads")
    rounds = {title: [] for title in ["adamw", *options.only]}
    for index in range(options.rounds):
        gflops = options.gflops or json.loads(run("product_rate", "--threads", options.threads).stdout)["gflops"]

        for title, measured in rounds.items():
            measured.append(one_round(title, shared | cases[title], index))
        bandwidth = add_floors([measured[-1] for measured in rounds.values()], gflops)
        print(f"round {index + 1}: matmuls at {gflops:.0f} GFLOP/s, memory at {bandwidth:.0f} GB/s", flush=True)
    report_peers(rounds)
    report_floors(rounds)


if __name__ == "__main__":
    main()
