"""The optimizer in examples/, the first release's Lion and the other methods of tests/methods get what
docs/add-an-optimizer.md promises."""

import json

import numpy as np
import pytest
import torch
from support import emulated, traces
from support.inspecting import tensor_lines
from support.programs import refused, run
from support.results import checkpoint_state, update_metrics
from support.small_run import CONFIG, SmallRun, folder_bytes
from support.torch_llama import logits_and_loss, random_llama

PROGRAM = "train_with_example"
LENGTH, ROWS, UPDATES, LR, DECAY, CLIP, BETA1 = 24, 4, 6, 1e-3, 0.5, 0.5, 0.8
RMSPROP = {"optimizer": "rmsprop", "rmsprop_alpha": 0.95, "rmsprop_momentum": 0.8, "rmsprop_eps": 1e-4, "lr": 1e-4}
LION = {"optimizer": "released_lion", "released_lion_beta1": BETA1}
SHAMPOO = {"optimizer": "shampoo", "lr": 0.05}
UNSTALLED = SHAMPOO | {"shampoo_download": "false", "num_training_steps": 4}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    small = SmallRun(folder)
    random_llama(**CONFIG).save_pretrained(folder / "model")
    settings = {"model_config": None, "init_from": folder / "model"}
    settings |= {"data_path": small.tokens, "layout": "stream", "shuffle": "false", "max_length": LENGTH}
    settings |= {"total_batch_size": ROWS, "num_training_steps": UPDATES, "scheduler": "wsd", "warmup_steps": 0}
    settings |= {"lr": LR, "weight_decay": DECAY, "grad_clipping": CLIP}

    def start(save_dir, ranks=1, status=0, prefix=(), **changes):
        return run(PROGRAM, *small.arguments(save_dir, settings | changes), ranks=ranks, status=status, prefix=prefix)

    start.tokens = memoryview(small.tokens.read_bytes()[1024:]).cast("H").tolist()
    return start


def lion_step(name, w, state):
    m = state.setdefault(name, torch.zeros_like(w))
    w.data.mul_(1 - LR * DECAY).sub_(LR * w.grad.lerp(m, BETA1).sign())
    m.lerp_(w.grad, 0.01)


def rmsprop_step(name, w, state):
    if name not in state:
        own = {key.removeprefix("rmsprop_"): value for key, value in RMSPROP.items() if key != "optimizer"}
        state[name] = torch.optim.RMSprop([w], weight_decay=DECAY, **own)
    state[name].step()


def shampoo_step(name, w, state):
    g = w.grad
    if name.endswith("_proj.weight"):
        state[name] = 0.9 * state.get(name, 0) + g @ g.T
        values, vectors = torch.linalg.eigh(state[name])
        g = vectors * (values + 1e-3) ** -0.25 @ vectors.T @ g / g.norm()
    w.data.sub_(SHAMPOO["lr"] * g)


def reference_losses(tokens, step):
    model, state = random_llama(**CONFIG), {}
    for first in range(0, UPDATES * ROWS, ROWS):
        model.zero_grad()
        loss = logits_and_loss(model, [tokens[i * LENGTH :][: LENGTH + 1] for i in range(first, first + ROWS)])[1]
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        for name, w in model.named_parameters():
            step(name, w, state)
        yield loss.item()


@pytest.mark.parametrize(("ranks", "sharding"), [(1, "none"), (2, "full")])
@pytest.mark.parametrize(("options", "step"), [(RMSPROP, rmsprop_step), (LION, lion_step)], ids=["rmsprop", "lion"])
def test_it_takes_pytorch_s_steps(train, tmp_path, options, step, ranks, sharding):
    train(tmp_path, ranks=ranks, sharding=sharding, **options)
    losses = [line["loss"] for line in update_metrics(tmp_path)]
    assert losses == pytest.approx(list(reference_losses(train.tokens, step)), abs=2e-5)


@pytest.mark.parametrize(("ranks", "device"), [(1, "cpu"), (3, "cpu"), (1, "emulator")])
def test_a_method_with_an_eigendecomposition_takes_pytorch_s_steps(train, tmp_path, ranks, device):
    prefix = emulated.prefix(races="ignore") if device == "emulator" else ()
    train(tmp_path, ranks=ranks, prefix=prefix, dtype="float32", **SHAMPOO)
    losses = [line["loss"] for line in update_metrics(tmp_path)]
    assert losses == pytest.approx(list(reference_losses(train.tokens, shampoo_step)), abs=2e-5)
    assert losses[-1] < losses[0] - 0.5


def test_a_matmul_that_every_rank_repeats_beside_divided_work_has_the_same_bits_on_each(train, tmp_path):
    """Only rank 0's statistics are saved, so a resume would show if another's differed."""
    options = {"ranks": 3, "prefix": emulated.prefix(races="ignore", sums="varied"), "dtype": "float32", **UNSTALLED}
    train(tmp_path / "whole", **options)
    train(tmp_path / "parts", stop_after=2, status=75, **options)
    train(tmp_path / "parts", **options)
    assert folder_bytes(tmp_path / "parts/model_4") == folder_bytes(tmp_path / "whole/model_4")


def test_its_launches_are_batched_and_it_needs_no_fp32_copies(train, tmp_path):
    def launches(optimizer):
        prefix = emulated.prefix(trace=tmp_path / optimizer, races="ignore")
        narrow = {"dtype": "bfloat16", "master_weights": "false", "state_dtype": "bfloat16", "optimizer": optimizer}
        assert json.loads(train(None, plan="true", json="true", **narrow).stdout)["memory"]["workspace"] == 0
        train(tmp_path / f"{optimizer}_run", prefix=prefix, num_training_steps=2, **narrow)
        (step,) = traces.steps(emulated.read_trace(tmp_path / optimizer))
        return traces.launches(step)

    assert max(launches("rmsprop"), launches("released_lion")) <= launches("adamw") + 2


@pytest.mark.parametrize("plan", [None, "true"])
@pytest.mark.parametrize(
    ("program", "method", "saying"),
    [
        (PROGRAM, "wrong_shape", ["wrong_shape.c:10", "m is [257, 41], but the result is [257, 40]"]),
        ("train_with_wrong_text", "wrong_text", ["wrong_text.c:10", "cbrt"]),
    ],
)
def test_a_wrong_formula_is_refused_before_the_run_starts(small, tmp_path, program, method, saying, plan):
    refused(program, *small.arguments(tmp_path / "run", {"optimizer": method, "plan": plan}), saying=saying)
    assert not (tmp_path / "run").exists()


def test_it_resumes_bit_for_bit_in_16_bits(train, tmp_path):
    train(tmp_path / "whole", dtype="bfloat16", **RMSPROP)
    train(tmp_path / "parts", dtype="bfloat16", stop_after=3, status=75, **RMSPROP)
    train(tmp_path / "parts", dtype="bfloat16", **RMSPROP)
    assert folder_bytes(tmp_path / "parts" / f"model_{UPDATES}") == folder_bytes(
        tmp_path / "whole" / f"model_{UPDATES}"
    )
    assert json.loads((tmp_path / "parts/settings.json").read_text())["options"]["rmsprop_alpha"] == 0.95


@pytest.mark.parametrize("sharding", ["none", "full"])
def test_a_logged_norm_is_the_whole_tensor_s(train, tmp_path, sharding):
    """Sharding splits the embedding and the head between the ranks."""
    train(tmp_path, ranks=2, sharding=sharding, log_tensors_every=UPDATES, **RMSPROP)
    norms = {
        name: np.linalg.norm(state["momentum_buffer"]) for name, state in checkpoint_state(tmp_path, UPDATES).items()
    }
    assert {name: line["momentum_norm"] for name, line in tensor_lines(tmp_path)[UPDATES].items()} == pytest.approx(
        norms, rel=1e-5
    )
    means = [line.get("optimizer/momentum_norm") for line in update_metrics(tmp_path)]
    assert means == [None] * (UPDATES - 1) + [pytest.approx(np.mean(list(norms.values())), rel=1e-5)]


def test_it_logs_host_numbers_and_the_scratch_of_divided_work(train, tmp_path):
    train(tmp_path, ranks=3, log_tensors_every=UPDATES, **SHAMPOO)
    lines = tensor_lines(tmp_path)[UPDATES]
    statistics = {name: s["statistics"] for name, s in checkpoint_state(tmp_path, UPDATES).items() if "_proj" in name}
    means = {name: line["mean_eigenvalue"] for name, line in lines.items() if "mean_eigenvalue" in line}
    assert means == pytest.approx({name: matrix.diagonal().mean() for name, matrix in statistics.items()}, rel=1e-5)
    assert (lines["lm_head.weight"]["rows"], lines["model.norm.weight"]["rows"]) == (CONFIG["vocab_size"], 1)


def test_too_many_numbers_cost_one_warning_and_a_long_name_is_refused_at_once(train, tmp_path):
    options = SHAMPOO | {"log_tensors_every": 1, "shampoo_names": 9}
    assert train(tmp_path / "many", shampoo_name_length=47, **options).stderr.count("left out") == 1
    assert len(tensor_lines(tmp_path / "many")) == UPDATES
    assert "47 bytes" in train(tmp_path / "long", shampoo_name_length=48, status=2, **options).stderr
    assert not (tmp_path / "long").exists()


def test_it_is_in_the_help():
    assert "--rmsprop_momentum" in run(PROGRAM, "--help").stdout
