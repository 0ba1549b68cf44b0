"""transformers' LLaMA with projections of any form, and with dropout that is given the programs' draws."""

from itertools import accumulate
from unittest import mock

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from support import draws
from support.layered_models import BLOCKS, PROJECTIONS
from support.rows import sequences_of
from support.small_run import CONFIG
from support.torch_llama import in_float64, logits_and_loss


class Projection(torch.nn.Module):
    def __init__(self, name, tensors, layers, drop):
        super().__init__()
        self.name, self.layers, self.drop = name, layers, drop
        for part in ("weight", "lora_A", "lora_B", "sparse_value", "scaling"):
            value = tensors.get(f"{name}.{part}")
            self.register_parameter(part, None if value is None else torch.nn.Parameter(torch.empty(value.shape)))
        self.support = tensors.get(f"{name}.sparse_index")

    def forward(self, x):
        scale = self.layers["scale"] if self.scaling is None else self.scaling.tanh()
        if self.support is not None:
            product = (scale * self.lora_B @ self.lora_A).to(self.sparse_value.dtype)
            weight = product.flatten().index_add(0, torch.from_numpy(self.support), self.sparse_value)
            return x @ weight.view(product.shape).T
        branch = scale * (self.drop(self.name, x) @ self.lora_A.T @ self.lora_B.T)
        return branch if self.weight is None else x @ self.weight.T + branch


class LayeredLlama:
    """In fp64."""

    def __init__(self, tensors, layers, seed=0, dropout=0, attention_dropout=0, lora_dropout=0):
        self.seed, self.places = seed, None
        config = LlamaConfig(**CONFIG, attention_dropout=attention_dropout, attn_implementation="eager")
        model = LlamaForCausalLM(config)
        for name in PROJECTIONS if layers else []:
            model.set_submodule(name, Projection(name, tensors, layers, lambda *at: self.drop(*at, lora_dropout)))
        self.model = in_float64(model)
        model.load_state_dict({name: torch.from_numpy(tensors[name]) for name in model.state_dict()})

        for name in ["model.embed_tokens", *(f"{block}.mlp" for block in BLOCKS)]:
            model.get_submodule(name).register_forward_hook(lambda _, __, y, name=name: self.drop(name, y, dropout))
        for name in (f"{block}.self_attn" for block in BLOCKS):
            module = model.get_submodule(name)
            module.register_forward_hook(lambda _, __, y, name=name: (self.drop(name, y[0], dropout), *y[1:]))

    def factors(self, name, rate, indices):
        key = draws.named_key(self.seed, draws.DROPOUT, name)
        return torch.from_numpy(draws.dropout_factors(key, rate, self.places, indices))

    def drop(self, name, x, rate):
        return x * self.factors(name, rate, np.arange(x.shape[-1])).to(x.dtype) if self.model.training else x

    def start_sequence(self, places):
        self.places, self.softmax_sites = places, (f"{block}.self_attn.softmax" for block in BLOCKS)

    def drop_softmax_weights(self, weights, p, training):
        """Takes the place of the dropout in transformers' attention."""
        _, heads, _, keys = weights.shape
        factors = self.factors(next(self.softmax_sites), p, draws.attention_draws(heads, keys))
        return weights * factors.transpose(0, 1).to(weights.dtype)

    def step(self, rows, length, first_row=0):
        """The mean loss with dropout, and its gradients. `first_row` is the number of rows[0] in the run."""
        places = (
            np.arange(start, start + len(sequence) - 1)
            for number, row in enumerate(rows, first_row)
            for sequence, start in zip(row, accumulate(map(len, row), initial=number * length), strict=False)
            if len(sequence) > 1
        )
        self.model.train().zero_grad()
        with (
            self.model.register_forward_pre_hook(lambda *_: self.start_sequence(next(places))),
            mock.patch("torch.nn.functional.dropout", self.drop_softmax_weights),
        ):
            _, loss = logits_and_loss(self.model, sequences_of(rows))
        loss.backward()
        return loss.item(), {name: parameter.grad.numpy() for name, parameter in self.model.named_parameters()}

    @torch.no_grad()
    def logits_and_loss(self, rows):
        """Without dropout."""
        return logits_and_loss(self.model.eval(), sequences_of(rows))
