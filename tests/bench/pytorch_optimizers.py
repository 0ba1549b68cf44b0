"""PyTorch's side of the optimizer benchmark: the authors' classes, called as the reference trainers call them."""

import importlib
import json
import sys
import time
import types
from pathlib import Path

import torch
from plain_optimizers import STEPS, PlainOptimizer
from transformers import LlamaConfig, LlamaForCausalLM


def authors_class(peers, package, module):
    """Goes past the package's __init__, which imports bitsandbytes for its 8-bit classes."""
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [str(Path(peers) / package)]
    return importlib.import_module(f"{package}.{module}").AdamW


def make_optimizer(job, model):
    flags = job["flags"]
    if flags["optimizer"] == "adamw":
        return torch.optim.AdamW(model.parameters(), lr=flags["lr"], weight_decay=flags["weight_decay"])
    if flags["optimizer"] in STEPS:
        return PlainOptimizer(model, flags)
    named = dict(model.named_parameters())
    targets = {"params": [named.pop(name) for name in list(named) if name.endswith("_proj.weight")]}
    targets |= {"rank": flags["rank"], "update_proj_gap": flags["update_proj_gap"], "proj_type": "std"}
    if flags["optimizer"] == "galore_adamw":
        kind = authors_class(job["peers"], "galore_torch", "adamw")
        targets["scale"] = flags["galore_scale"]
    else:
        kind = authors_class(job["peers"], "apollo_torch", "apollo")
        targets |= {"scale": flags["apollo_scale"], "proj": "random", "scale_type": flags["scale_type"]}
    groups = [{"params": list(named.values())}, targets]
    return kind(groups, lr=flags["lr"], weight_decay=flags["weight_decay"], no_deprecation_warning=True)


def main():
    job = json.loads(sys.argv[1])
    flags = job["flags"]
    torch.set_num_threads(flags["threads"])
    with torch.device(flags["device"]):
        model = LlamaForCausalLM(LlamaConfig.from_json_file(flags["model_config"]))
    for parameter in model.parameters():
        parameter.grad = 1e-3 * torch.randn_like(parameter)
    optimizer, seconds = make_optimizer(job, model), []
    wait = getattr(torch, flags["device"]).synchronize
    for _ in range(flags["num_training_steps"]):
        wait()
        started = time.perf_counter()
        optimizer.step()
        wait()
        seconds.append(time.perf_counter() - started)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
