"""The example of docs/add-an-optimizer.md, which the build compiles from that page, gets what the page promises."""

import json

import pytest
import torch
from support.programs import run
from support.results import update_metrics
from support.small_run import CONFIG, SmallRun, folder_bytes
from support.torch_llama import logits_and_loss, random_llama

PROGRAM = "train_with_example"
LENGTH, ROWS, UPDATES, LR, DECAY, CLIP, BETA1 = 24, 4, 6, 1e-3, 0.5, 0.5, 0.8


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    small = SmallRun(folder)
    random_llama(**CONFIG).save_pretrained(folder / "model")
    settings = {"optimizer": "lion", "lion_beta1": BETA1, "model_config": None, "init_from": folder / "model"}
    settings |= {"data_path": small.tokens, "layout": "stream", "shuffle": "false", "max_length": LENGTH}
    settings |= {"total_batch_size": ROWS, "num_training_steps": UPDATES, "scheduler": "wsd", "warmup_steps": 0}
    settings |= {"lr": LR, "weight_decay": DECAY, "grad_clipping": CLIP}

    def start(save_dir, ranks=1, status=0, **changes):
        return run(PROGRAM, *small.arguments(save_dir, settings | changes), ranks=ranks, status=status)

    start.tokens = memoryview(small.tokens.read_bytes()[1024:]).cast("H").tolist()
    return start


def lion_losses(tokens):
    model = random_llama(**CONFIG)
    momenta = [torch.zeros_like(w) for w in model.parameters()]
    for first in range(0, UPDATES * ROWS, ROWS):
        model.zero_grad()
        loss = logits_and_loss(model, [tokens[i * LENGTH :][: LENGTH + 1] for i in range(first, first + ROWS)])[1]
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        for w, m in zip(model.parameters(), momenta, strict=True):
            w.data.mul_(1 - LR * DECAY).sub_(LR * w.grad.lerp(m, BETA1).sign())
            m.lerp_(w.grad, 0.01)
        yield loss.item()


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_takes_lions_steps(train, tmp_path, ranks):
    train(tmp_path, ranks=ranks)
    losses = [line["loss"] for line in update_metrics(tmp_path)]
    assert losses == pytest.approx(list(lion_losses(train.tokens)), abs=2e-5)


def test_it_resumes_bit_for_bit_in_16_bits(train, tmp_path):
    train(tmp_path / "whole", dtype="bfloat16")
    train(tmp_path / "parts", dtype="bfloat16", stop_after=3, status=75)
    train(tmp_path / "parts", dtype="bfloat16")
    assert folder_bytes(tmp_path / "parts" / f"model_{UPDATES}") == folder_bytes(
        tmp_path / "whole" / f"model_{UPDATES}"
    )
    assert json.loads((tmp_path / "parts/settings.json").read_text())["options"]["lion_beta1"] == BETA1


def test_it_is_in_the_help():
    assert "--lion_beta2" in run(PROGRAM, "--help").stdout
