"""One update after another, on transformers' LLaMA with each layer's dense weight put in."""

import torch

from support.torch_methods import full_rank, normalising, projecting, spikes
from support.torch_methods.layers import Layer, prune
from support.torch_methods.parts import Parameter, Update
from support.torch_methods.schedules import multiplier
from support.torch_methods.soap import soap


def plain_sgd(u, p):
    p.count_step()
    p.value = p.value - u.rate * p.gradient


RULES = {
    "adam": full_rank.adam,
    "adamw": full_rank.adamw,
    "sgd": full_rank.sgd,
    "adafactor": full_rank.adafactor,
    "lion": full_rank.lion,
    "cautious_adamw": full_rank.cautious_adamw,
    "ademamix": full_rank.ademamix,
    "came": full_rank.came,
    "adam8bit": full_rank.adam8bit,
    "adam_mini": normalising.adam_mini,
    "mars": normalising.mars,
    "scale": normalising.scale,
    "muon": full_rank.muon,
    "soap": soap,
    "normuon": full_rank.normuon,
    "galore_adamw": projecting.galore_adamw,
    "galore_adamw8bit": projecting.galore_adamw8bit,
    "galore_adafactor": projecting.galore_adafactor,
    "fira_adamw": projecting.fira_adamw,
    "apollo_adamw": projecting.apollo_adamw,
    "ldadam": projecting.ldadam,
    "golore_adamw": projecting.golore_adamw,
    "golore_adamw8bit": projecting.golore_adamw8bit,
    "golore_sgd": projecting.golore_sgd,
    "spam_adamw": spikes.spam_adamw,
    "stable_spam_adamw": spikes.stable_spam_adamw,
    "loro_optimizer": full_rank.hugging_face_adamw,  # for the regular tensors
}


def stream_batch(number, tokens, rows, length):
    """An update's rows in file order, each with one token more than `length`."""
    return tokens.unfold(0, length + 1, length)[(number - 1) * rows : number * rows]


class Trainer:
    def __init__(self, model, options, weights, warm_start=0):
        """`weights` has tensors under a checkpoint's names. `warm_start` counts another method's updates."""
        self.model, self.options = model, options
        self.origin = warm_start if options.peft_model in ("lora", "relora", "restart_lora") else 0
        self.parameters = {name: Parameter(name, value.clone()) for name, value in weights.items()}
        names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
        self.layers = [Layer(options, name, self.parameters) for name in names]
        frozen = {p.name for layer in self.layers for p in layer.frozen() if p}
        self.trained = [p for p in self.parameters.values() if p.name not in frozen]
        self.restart_period = options.restart_every
        if options.peft_model in ("sltrain", "restart_sltrain", "restart_lora"):
            self.restart_period = options.restart_every or options.cycle_length

    def loss(self, rows):
        weights = {name: p.value for name, p in self.parameters.items() if "_proj." not in name}
        weights |= {f"{layer.name}.weight": layer.dense() for layer in self.layers}
        logits = torch.func.functional_call(self.model, weights, rows[:, :-1], {"use_cache": False}).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    def rate(self, number):
        o = self.options
        finished, length = number - 1 - self.origin, o.num_training_steps - self.origin
        if self.restart_period and finished >= self.restart_period:
            return o.lr * multiplier(o, "cosine_quick_recovery", self.restart_period, length, finished)
        any_cycle = self.origin and o.scheduler == "cosine_restarts"
        cycle = o.cycle_length if o.cycle_length and (any_cycle or length % o.cycle_length == 0) else length
        return o.lr * multiplier(o, o.scheduler, cycle, length, finished)

    def find_gradients(self, rows, parameters):
        for p in parameters:
            p.value.requires_grad_()
        loss = self.loss(rows)
        gradients = torch.autograd.grad(loss, [p.value for p in parameters])
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
        clipping = min(1, self.options.grad_clipping / (norm + 1e-6)) if self.options.grad_clipping else 1
        for p, gradient in zip(parameters, gradients, strict=True):
            p.value, p.gradient = p.value.detach(), clipping * gradient
        return loss.item(), norm

    def update(self, number, rows):
        """Gives what metrics.jsonl records."""
        o, u = self.options, Update(self.options, number, self.rate(number), self.model.config.head_dim)
        if o.peft_model == "golore" and all(p.state.get("step", 0) % o.update_proj_gap == 0 for p in self.trained):
            loss, norm = self.find_gradients(rows, self.regular() + [layer.w for layer in self.layers])
            for layer in self.layers:
                layer.renew_basis(u)
        else:
            loss, norm = self.find_gradients(rows, self.trained)
        self.step(u)
        if o.peft_model == "relora":
            self.merge_and_reset(u)
        if self.restart_period and (number - self.origin) % self.restart_period == 0:
            for layer in self.layers:
                layer.refactorise(layer.b.value @ layer.a.value)
            self.discard_state()
        return {"loss": loss, "gradnorm": norm, "lr": u.rate}

    def regular(self):
        return [p for p in self.trained if ".lora_" not in p.name]

    def discard_state(self):
        for p in self.trained:
            p.state = {}

    def step(self, u):
        o = self.options
        rule = RULES[o.optimizer]
        if (o.optimizer, o.peft_model) == ("golore_sgd", "golore"):
            rule = plain_sgd
        for p in self.regular() if o.optimizer == "loro_optimizer" else self.trained:
            rule(u, p)
        if o.optimizer == "loro_optimizer":
            exact = u.number % (o.loro_period or o.cycle_length) == 0
            for layer in self.layers:
                layer.loro_step(u, exact, self.model.config.hidden_size)
            if exact:
                self.discard_state()

    def merge_and_reset(self, u):
        o, count = self.options, u.number - self.origin

        def is_due(period):
            return count > period and count % period == 1

        if is_due(o.relora):
            for layer in self.layers:
                layer.merge(u)
        everything = o.relora_reset == "all"
        resets = o.reset_optimizer_on_relora or o.optimizer_random_pruning or o.optimizer_magnitude_pruning
        if resets and is_due(o.relora if everything else o.cycle_length or o.relora):
            for p in self.trained:
                if everything or ".lora_" in p.name:
                    prune(u, p)
