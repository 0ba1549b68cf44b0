"""What the rules are given: the options, an update and a parameter. A rule is a function of the last two."""

from dataclasses import dataclass, field

import torch


@dataclass
class Options:
    """lm-train's names and defaults."""

    num_training_steps: int
    lr: float
    warmup_steps: int
    optimizer: str = "adamw"
    peft_model: str = "full-rank"
    seed: int = 42
    weight_decay: float = 0
    grad_clipping: float = 0

    scheduler: str = "cosine"
    min_lr_ratio: float = 0.1
    cycle_length: int | None = None
    restart_warmup_steps: int = 100
    adjust_step: int = 0
    recovery_steps: int = 10

    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_eps: float | None = None
    adam8bit_block_size: int = 2048
    bitsandbytes_eps: bool = False
    beta1: float = 0
    ademamix_beta3: float = 0.9999
    ademamix_alpha: float = 2
    ademamix_beta3_warmup: int = 0
    ademamix_alpha_warmup: int = 0
    came_beta3: float = 0.9999
    came_eps: float = 1e-16
    muon_lr: float = 0.02
    muon_momentum: float = 0.95
    muon_nesterov: bool = True
    muon_scaling: str = "original"
    precondition_frequency: int = 10
    max_precond_dim: int = 10000
    shampoo_beta: float = -1
    normuon_beta2: float = 0.95
    mars_gamma: float = 0.025
    lr_1d: float | None = None
    weight_decay_1d: float = 0.1

    rank: int = 32
    opt_rank: int = -1
    update_proj_gap: int = 50
    proj_type: str = "std"
    galore_scale: float = 1
    galore_use_nl: bool = False
    disable_nl: bool = False
    rand_ratio: float = -1
    proj: str = "random"
    scale_type: str = "tensor"
    apollo_scale: float = 1
    scale_front: bool = False
    ldadam_rho: float = 0.908

    update_gap: int = 500
    warmup_epoch: int = 150
    threshold: float = 5000
    density: float = 1
    gamma1: float = 0.85
    gamma2: float = 0.999
    gamma3: float = 0.999
    total_T: int = 20000
    eta: float = 0.5

    lora_alpha: float | None = None
    train_scaling: bool = False
    sp_ratio: float = 0.01
    random_subspace: bool = False
    restart_every: int | None = None
    loro_period: int | None = None
    relora: int = 500
    relora_reset: str = "factors"
    reset_optimizer_on_relora: bool = True
    optimizer_random_pruning: float = 0
    optimizer_magnitude_pruning: float = 0


@dataclass
class Update:
    options: Options
    number: int  # from 1
    rate: float
    head_dim: int


@dataclass
class Parameter:
    name: str
    value: torch.Tensor
    is_target: bool = False
    gradient: torch.Tensor | None = None
    state: dict = field(default_factory=dict)  # under a checkpoint's names; what is absent is zero

    def count_step(self):
        self.state["step"] = self.state.get("step", 0) + 1
        return self.state["step"]

    def average(self, key, keep, sample):
        self.state[key] = keep * self.state.get(key, 0) + (1 - keep) * sample
        return self.state[key]

    def decay(self, update, rate=None):
        self.value = self.value * (1 - (update.rate if rate is None else rate) * update.options.weight_decay)
