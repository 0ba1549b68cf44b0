"""The PyTorch version of the methods, by which test_methods.py judges lm-train, replays the recorded runs too.

It leaves out the runs whose schedules it lacks.
"""

import json

import pytest
import torch
from safetensors.torch import load_file
from support.golden import GOLDEN_CASES, check_updates, read_case
from support.programs import FULL
from support.samples import read_tokens
from support.torch_methods.parts import Options
from support.torch_methods.trainer import Trainer, stream_batch
from transformers import LlamaConfig, LlamaForCausalLM

OTHER_SCHEDULES = ["adamw_cosine_floor", "adamw_cosine_nanogpt", "adamw_linear", "adamw_wsd"]
SAMPLE = ["fira_adamw", "loro", "sltrain_restarts"]


def options_in(words):
    options = {}
    for flag, word in zip(words, [*words[1:], "--"], strict=True):
        if flag.startswith("--"):
            options[flag[2:]] = True if word.startswith("--") else json.loads(word) if word[0].isdigit() else word
    return options


@pytest.mark.parametrize("name", [name for name in GOLDEN_CASES if name not in OTHER_SCHEDULES] if FULL else SAMPLE)
def test_the_pytorch_version_replays_a_recorded_run(name, shared):
    case = read_case(name, shared)
    options, start = options_in(case["args"]), shared / "golden" / case["init"]
    assert not options.pop("lora_dropout", 0)
    batch = (
        torch.tensor(read_tokens(shared / "golden/tokens.bin")),
        options.pop("total_batch_size"),
        options.pop("max_length"),
    )
    model = LlamaForCausalLM(LlamaConfig.from_json_file(start / "config.json"))
    trainer = Trainer(model, Options(**options), load_file(start / "model.safetensors"))
    check_updates([trainer.update(k, stream_batch(k, *batch)) for k in range(1, len(case["loss"]) + 1)], case)
    assert trainer.loss(stream_batch(1, *batch)).item() == pytest.approx(case["final_loss"], abs=case["tolerance"])
