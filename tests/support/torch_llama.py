"""transformers' LlamaForCausalLM as the reference model.

The reference models have large weights, because at the usual 0.02 a wrong RoPE layout hardly moves the logits.
"""

import copy

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM


def random_llama(**shape):
    """Weights large enough for sharp attention, and uneven gains: at the usual 0.02, mistakes hardly show."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**shape))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=1.5 * parameter.shape[1] ** -0.5)
    return model


def random_model(family, **keys):
    """The weights are large enough for sharp attention, the norm weights are uneven, and no bias is 0."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **copy.deepcopy(keys)))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=0.5 if "bias" in name else 1.5 * parameter.shape[1] ** -0.5)
    return model


def in_float64(model):
    """transformers' norm computes in fp32 whatever the model's type, so PyTorch's own takes its place."""
    for name, module in list(model.named_modules()):
        if name.endswith("norm"):
            norm = torch.nn.RMSNorm(module.weight.shape, eps=module.variance_epsilon)
            norm.weight = module.weight
            model.set_submodule(name, norm)
    return model.double()


def load_llama(folder):
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits_and_loss(model, sequences):
    """Each sequence runs alone. Gives the logits of the positions that have a target, in order, and their mean loss."""
    logits = torch.cat([model(torch.tensor([ids[:-1]]), use_cache=False).logits[0] for ids in sequences])
    targets = torch.tensor([target for ids in sequences for target in ids[1:]])
    return logits, torch.nn.functional.cross_entropy(logits, targets, reduction="none").double().mean()


@torch.no_grad()
def mean_loss(model, sequences):
    return logits_and_loss(model, sequences)[1].item()


def relative_error(ours, reference):
    assert ours.shape == reference.shape
    return np.linalg.norm(ours.astype(np.float64) - reference) / np.linalg.norm(reference.astype(np.float64))
