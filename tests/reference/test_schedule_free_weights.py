"""Schedule-Free keeps other tensors than its authors do, and still gives their weights."""

import pytest
import torch
from support.methods import LENGTH, UPDATES, options_of
from support.results import checkpoint_state, checkpoint_weights, update_metrics
from support.samples import bare_sample, read_tokens
from support.small_run import CONFIG, SmallRun
from support.torch_llama import in_float64
from support.torch_methods.checkpoints import read_weights
from support.torch_methods.parts import Options
from support.torch_methods.trainer import Trainer, stream_batch
from transformers import LlamaConfig, LlamaForCausalLM


@pytest.mark.quick
def test_both_sets_of_weights_follow_the_authors_recurrence(real_text, tmp_path):
    """The reference keeps y and z in fp64, and sums the squared learning rates as it goes."""
    small = SmallRun(tmp_path)
    text = bare_sample(tmp_path / "tokens.bin", list(real_text)).path
    rows, warmup, beta1, beta2, lr, decay = 5, 4, 0.8, 0.99, 0.01, 0.3
    options = options_of(
        "schedule_free_adamw", tmp_path, model={"vocab_size": 256}, data_path=text, layout="stream", shuffle="false"
    )
    options |= {"total_batch_size": rows, "warmup_steps": warmup, "adam_beta1": beta1, "adam_beta2": beta2}
    small.train(tmp_path / "start", **options | {"lr": 0, "num_training_steps": 1})
    small.train(tmp_path / "run", **options, lr=lr, weight_decay=decay, grad_clipping=0, scheduler="linear")

    start = read_weights(tmp_path / "start", 1)
    llama = in_float64(LlamaForCausalLM(LlamaConfig(**CONFIG | {"num_hidden_layers": 1, "vocab_size": 256})))
    trainer, total = Trainer(llama, Options(UPDATES, lr, warmup), start), 0
    tokens = torch.tensor(read_tokens(text))
    for k, line in enumerate(update_metrics(tmp_path / "run"), 1):
        loss, _ = trainer.find_gradients(stream_batch(k, tokens, rows, LENGTH), trainer.trained)
        eta = lr * min(1, k / warmup)
        assert (line["loss"], line["lr"]) == pytest.approx((loss, eta), rel=1e-5)
        total += eta**2
        c = eta**2 / total
        for p in trainer.trained:
            root = (p.average("v", beta2, p.gradient**2) / (1 - beta2**k)).sqrt()
            d, z = p.gradient / (root + 1e-8) + decay * p.value, p.state.get("z", p.value)
            p.value, p.state["z"] = p.value.lerp(z, c) - eta * (1 - beta1 * (1 - c)) * d, z - eta * d

    weights, state = checkpoint_weights(tmp_path / "run", UPDATES), checkpoint_state(tmp_path / "run", UPDATES)
    for p in trainer.trained:
        x, allowed = p.state["z"].lerp(p.value, 1 / beta1), 1e-3 * (p.value - start[p.name]).norm()
        assert (x - p.value).norm() > 20 * allowed, p.name
        assert (torch.tensor(weights[p.name]) - x).norm() <= allowed, p.name
        assert (torch.tensor(state[p.name]["training_weight"]) - p.value).norm() <= allowed, p.name
