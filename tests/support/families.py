"""Changes to the small model's config that give it each family's architecture."""

from itertools import product

from support.methods import SHARDINGS
from support.sampling import in_turn

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12, "beta_fast": 1.5, "beta_slow": 0.1}

# A bias in k_proj has no gradient in a layer with neither RoPE nor QK-norm, and Adam would magnify its rounding.
FAMILIES = {
    "qwen3": {"model_type": "qwen3", "head_dim": 14, "attention_bias": True, "rope_theta": 5},
    "olmo2": {"model_type": "olmo2", "rope_scaling": YARN},
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [1, 0, 1], "mlp_bias": True, "hidden_act": "swish"},
}
SHARDED_FAMILIES = [(*pair, ranks) for pair, ranks in in_turn(product(FAMILIES, SHARDINGS), 2, 3)]
# With heads of 32, the 16-bit types take the tensor cores.
TILED = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}


def family_model(family, **changes):
    return FAMILIES[family] | {"num_hidden_layers": 3} | changes
