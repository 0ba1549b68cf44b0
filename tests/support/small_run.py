"""A small model and made-up text, for tests of the programs that need no reference."""

import json
import random

from support.programs import refused, run
from support.tokenizing import json_lines

CONFIG = {
    "vocab_size": 257,
    "hidden_size": 40,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.08,
}
MEASURED = ("throughput_tokens", "max_memory", "mfu", "refresh_seconds", "bytes_sent")


def made_up_texts(count, seed):
    """From empty to a few rows long."""
    draw = random.Random(seed)
    words = ["the", "a", "rank", "shard", "sends", "waits", "for", "each", "token", "row", "and", "then", "saves"]
    return [" ".join(draw.choices(words, k=draw.choice([0, 1, 3, 6, 30]))) for _ in range(count)]


class SmallRun:
    """Data and a model config in `folder`, and lm-train commands over them."""

    def __init__(self, folder):
        for name, count in (("train", 150), ("validation", 40)):
            (folder / f"{name}.jsonl").write_bytes(json_lines(made_up_texts(count, count)))
            run("lm-tokenize", "--tokenizer", "bytes", "--output", folder, folder / f"{name}.jsonl")
        self.tokens, self.validation = folder / "train.bin", folder / "validation.bin"
        self.dataset = folder / "dataset" / "train.h5"
        run("lm-shard", "--output", self.dataset, "--shard_tokens", 1500, self.tokens)
        self.config = folder / "config.json"
        self.config.write_text(json.dumps(CONFIG))

    def arguments(self, save_dir, changes):
        """An option that is set to None is left out, and one that is set to a list is repeated."""
        options = {
            "model_config": self.config,
            "data_path": self.dataset,
            "save_dir": save_dir,
            "max_length": 48,
            "total_batch_size": 11,
            "batch_size": 4,
            "num_training_steps": 12,
            "warmup_steps": 2,
            "lr": 3e-3,
            "weight_decay": 0.1,
            "grad_clipping": 1,
            "threads": 1,
            **changes,
        }
        listed = {name: value if isinstance(value, list) else [value] for name, value in options.items()}
        return [f"--{name}={value}" for name, values in listed.items() for value in values if value is not None]

    def train(self, save_dir, ranks=1, status=0, env=None, prefix=(), **changes):
        return run("lm-train", *self.arguments(save_dir, changes), ranks=ranks, status=status, env=env, prefix=prefix)

    def refuse(self, save_dir, saying, ranks=1, env=None, prefix=(), **changes):
        return refused(
            "lm-train", *self.arguments(save_dir, changes), saying=saying, ranks=ranks, env=env, prefix=prefix
        )


def metrics(save_dir):
    """Every line, less what depends on the machine or the ranks."""
    lines = map(json.loads, (save_dir / "metrics.jsonl").read_text().splitlines())
    return [{key: line[key] for key in line if key not in MEASURED} for line in lines]


def folder_bytes(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
