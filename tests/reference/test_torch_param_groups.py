"""--param_group follows torch.optim's param_groups, with frozen tensors left out of the optimizer."""

import re

import numpy as np
import pytest
import torch
from support.results import checkpoint_weights, update_metrics
from support.small_run import CONFIG
from support.torch_llama import logits_and_loss, random_llama

STEPS, SEQUENCES, LENGTH, LR, WEIGHT_DECAY, CLIPPING = 6, 3, 20, 3e-3, 0.1, 0.5
GROUPS = [
    (r"mlp|(?<!layer)norm", {"lr_scale": 3, "weight_decay": 0}),
    (r"\.(?P<block>\d)\.mlp\.down", {"weight_decay": 2}),
    (r"embed_tokens|[kv]_proj|0\.input", {"frozen": 1}),
    (r"1\.self_attn\.v", {"frozen": 0, "lr_scale": 0.25}),
    (r"o_proj\.weight$", {"lr_scale": 0}),
]


def torch_groups(model):
    for name, parameter in model.named_parameters():
        own = {"lr_scale": 1, "weight_decay": WEIGHT_DECAY, "frozen": 0}
        for pattern, settings in GROUPS:
            own |= settings if re.search(pattern, name) else {}
        parameter.requires_grad_(not own["frozen"])
        if parameter.requires_grad:
            yield {"params": [parameter], "lr": LR * own["lr_scale"], "weight_decay": own["weight_decay"]}


@pytest.mark.parametrize(("name", "optimizer_class"), [("adamw", torch.optim.AdamW), ("adam", torch.optim.Adam)])
def test_training_follows_pytorch(name, optimizer_class, small, tmp_path):
    model = random_llama(**CONFIG, tie_word_embeddings=name == "adam")
    model.save_pretrained(tmp_path / "model")
    first = {key: parameter.detach().numpy().copy() for key, parameter in model.named_parameters()}
    groups = [" ".join([pattern, *(f"{k}={v}" for k, v in settings.items())]) for pattern, settings in GROUPS]
    start = {"model_config": None, "init_from": tmp_path / "model", "optimizer": name, "param_group": groups}
    data = {"data_path": small.tokens, "layout": "stream", "shuffle": "false"}
    data |= {"max_length": LENGTH, "total_batch_size": SEQUENCES}
    steps = {"scheduler": "constant", "warmup_steps": 0, "num_training_steps": STEPS, "grad_clipping": CLIPPING}
    small.train(tmp_path / "run", **start, **data, **steps, lr=LR, weight_decay=WEIGHT_DECAY)

    tokens = np.fromfile(small.tokens, np.uint16, offset=1024).tolist()
    optimizer = optimizer_class(torch_groups(model))
    for step, line in enumerate(update_metrics(tmp_path / "run")):
        starts = range(step * SEQUENCES * LENGTH, (step + 1) * SEQUENCES * LENGTH, LENGTH)
        optimizer.zero_grad()
        _, loss = logits_and_loss(model, [tokens[at : at + LENGTH + 1] for at in starts])
        loss.backward()
        assert line["loss"] == pytest.approx(loss.item(), abs=2e-5)
        assert line["gradnorm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING), rel=1e-4)
        optimizer.step()
    ours = checkpoint_weights(tmp_path / "run", STEPS)
    for key, parameter in model.named_parameters():
        theirs = parameter.detach().numpy()
        assert np.linalg.norm(ours[key] - theirs) <= 1e-3 * np.linalg.norm(theirs - first[key]), key
