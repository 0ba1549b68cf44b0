"""The form of linear layer in examples/ gets what docs/change-the-model.md promises, from its one file and one row."""

import json

import pytest
import torch
from support import emulated
from support.programs import refused, run
from support.results import checkpoint_weights, update_metrics
from support.small_run import CONFIG, folder_bytes, metrics
from support.torch_forms import model_with_form, save_with_form
from support.torch_llama import load_llama, logits_and_loss, mean_loss

LENGTH, SEQUENCES, STEPS, LR, MULTIPLIER = 24, 4, 4, 3e-3, 2.5


class RowScaled(torch.nn.Module):
    def __init__(self, dense):
        super().__init__()
        self.weight, self.row_scale = dense.weight, torch.nn.Parameter(0.1 * torch.randn(dense.out_features))

    def forward(self, x):
        return (1 + MULTIPLIER * self.row_scale) * (x @ self.weight.T)


@pytest.fixture(scope="module")
def train(small, tmp_path_factory):
    layers = {"form": "row_scaled", "row_scale_multiplier": MULTIPLIER}
    model = save_with_form(tmp_path_factory.mktemp("form"), model_with_form(RowScaled), layers)
    settings = {
        "model_config": None,
        "init_from": model,
        "peft_model": "row_scaled",
        "row_scale_multiplier": MULTIPLIER,
    }
    settings |= {"data_path": small.tokens, "layout": "stream", "shuffle": "false", "max_length": LENGTH}
    settings |= {"total_batch_size": SEQUENCES, "batch_size": 1, "num_training_steps": STEPS, "scheduler": "wsd"}
    settings |= {"warmup_steps": 0, "lr": LR, "weight_decay": 0, "grad_clipping": 0, "adam_eps": 1e-5}

    def start(save_dir, ranks=1, status=0, prefix=(), **changes):
        arguments = small.arguments(save_dir, settings | changes)
        return run("train_with_form", *arguments, ranks=ranks, status=status, prefix=prefix)

    return start


def batch_of(small, step):
    tokens = memoryview(small.tokens.read_bytes()[1024:]).cast("H").tolist()
    return [tokens[i * LENGTH :][: LENGTH + 1] for i in range(step * SEQUENCES, (step + 1) * SEQUENCES)]


@pytest.fixture(scope="module")
def pytorch_losses(small):
    model, losses = model_with_form(RowScaled), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0, eps=1e-5)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = logits_and_loss(model, batch_of(small, step))[1]
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_the_gradient_check_passes_it(small):
    run("gradients_with_form", small.config)


@pytest.mark.parametrize(
    ("mistake", "saying"),
    [("flag", "finite differences"), ("one value", "vera_d[1] with vera"), ("merge", "once merged")],
)
def test_the_gradient_check_finds_a_mistake_in_an_added_form(mistake, saying, small):
    result = run("gradients_with_form", small.config, env={"PLANTED_MISTAKE": mistake}, status=1)
    assert saying in result.stdout + result.stderr


def test_frozen_factors_keep_their_draws_beside_a_loaded_weight_and_a_vector_may_be_long(train, tmp_path):
    dense = save_with_form(tmp_path / "dense", model_with_form(lambda layer: layer), None)
    train(tmp_path / "run", init_from=dense, peft_model="vera", rank=700)
    weights, layer = checkpoint_weights(tmp_path / "run", STEPS), "model.layers.0.mlp.up_proj"
    assert (
        weights[f"{layer}.vera_B"].all()
        and weights[f"{layer}.vera_b"].all()
        and (weights[f"{layer}.vera_d"] != 1).all()
    )


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(1, {}), (2, {"sharding": "optimizer"}), (3, {"sharding": "full", "activation_checkpointing": "block"})],
)
def test_it_takes_pytorch_s_steps_in_every_sharding_mode(ranks, options, train, pytorch_losses, tmp_path):
    train(tmp_path, ranks=ranks, **options)
    assert [line["loss"] for line in update_metrics(tmp_path)] == pytest.approx(pytorch_losses, abs=2e-5)


def test_it_takes_them_on_the_cuda_back_end(train, pytorch_losses, tmp_path):
    train(tmp_path, prefix=emulated.prefix(), device="cuda", dtype="float32", batch_size=2)
    assert [line["loss"] for line in update_metrics(tmp_path)] == pytest.approx(pytorch_losses, abs=2e-5)


def test_it_resumes_bit_for_bit_in_16_bits_and_refuses_another_value_of_its_flag(train, tmp_path):
    options = {"dtype": "bfloat16", "optimizer": "galore_adamw", "rank": 4}
    train(tmp_path / "whole", **options)
    train(tmp_path / "parts", stop_after=2, status=75, **options)
    assert "--row_scale_multiplier 2.5" in train(tmp_path / "parts", status=2, row_scale_multiplier=1, **options).stderr
    train(tmp_path / "parts", **options)
    assert folder_bytes(tmp_path / "parts/model_4") == folder_bytes(tmp_path / "whole/model_4")


def test_help_and_the_plan_know_it(train, tmp_path):
    assert "--row_scale_multiplier" in run("train_with_form", "--help").stdout
    train(tmp_path)
    planned = json.loads(train(None, plan="true", json="true").stdout)
    assert planned["parameters"] == sum(array.size for array in checkpoint_weights(tmp_path, STEPS).values())


def test_it_is_merged_for_scoring_and_export(train, small, tmp_path):
    save_dir, targets = tmp_path / "run", SEQUENCES * LENGTH
    train(save_dir, val_data_path=small.tokens, allow_val_overlap="true", eval_max_tokens=targets)
    run("convert_with_form", save_dir, tmp_path / "export")
    data = ["--data_path", small.tokens, "--layout", "stream", "--max_length", LENGTH, "--max_tokens", targets]
    score = json.loads(run("eval_with_form", "--checkpoint", save_dir, *data, "--json").stdout)
    losses = [score["loss"], mean_loss(load_llama(tmp_path / "export"), batch_of(small, 0))]
    assert losses == pytest.approx(2 * [metrics(save_dir)[-1]["eval_loss"]], abs=1e-5)
    refused("lm-convert", save_dir, tmp_path / "other", saying=["row_scaled"])


def test_a_comparison_gives_it_no_rank(train, tmp_path):
    train(tmp_path / "run")
    table = run("eval_with_form", "compare", tmp_path / "run", "--format", "csv").stdout
    assert '"run","row_scaled + adamw",' in table


def test_on_a_dense_model_it_starts_with_the_same_function(train, tmp_path):
    dense = save_with_form(tmp_path / "dense", model_with_form(lambda layer: layer), None)
    train(tmp_path / "scaled", init_from=dense)
    train(tmp_path / "plain", init_from=dense, peft_model="full-rank")
    scaled, plain = (update_metrics(tmp_path / name) for name in ("scaled", "plain"))
    assert scaled[0]["loss"] == pytest.approx(plain[0]["loss"], abs=1e-6) and scaled[-1]["loss"] != plain[-1]["loss"]
    assert (
        CONFIG["hidden_size"]
        == checkpoint_weights(tmp_path / "scaled", STEPS)["model.layers.0.mlp.down_proj.row_scale"].size
    )
