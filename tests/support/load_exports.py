"""usage: python load_exports.py IDS_JSON FOLDER...

Loads each export with whichever transformers comes first on the path, generates and saves it again. Prints a JSON
object with the version and each folder's warnings, and leaves FOLDER.npy, its logits for the ids."""

import json
import logging
import sys
import tempfile
import warnings
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

CHAT = [{"role": "user", "content": "Name a colour, s'il te plaît."}]


def tokenizer_facts(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.chat_template and tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(chat or CHAT[0]["content"])["input_ids"]
    return {"chat": chat, "ids": ids, "special": sorted(tokenizer.all_special_tokens), "eos": tokenizer.eos_token_id}


@torch.no_grad()
def use(folder, ids):
    model, problems = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", output_loading_info=True)
    facts = {"class": type(model).__name__, "dtype": str(model.dtype), "eos": model.generation_config.eos_token_id}
    facts["window"] = getattr(model.config, "sliding_window", None)
    ids = torch.tensor([ids])
    np.save(f"{folder}.npy", model.float()(ids).logits[0].numpy())
    model.generate(ids[:, :3], attention_mask=torch.ones(1, 3, dtype=torch.long), max_new_tokens=2)
    with tempfile.TemporaryDirectory() as again:
        model.config.save_pretrained(again)
        model.generation_config.save_pretrained(again)
    facts["tokenizer"] = tokenizer_facts(folder) if (Path(folder) / "tokenizer.json").exists() else None
    return facts | {"problems": [str(item) for items in problems.values() for item in items]}


def use_and_listen(folder, ids):
    log = BufferingHandler(capacity=1000)
    log.setLevel(logging.WARNING)
    transformers.logging.set_verbosity_warning()
    transformers.logging.warning_once.cache_clear()
    logging.getLogger("transformers").addHandler(log)
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        facts = use(folder, ids)
    logging.getLogger("transformers").removeHandler(log)
    facts["problems"] += [record.getMessage() for record in log.buffer] + [str(item.message) for item in raised]
    return facts


def load_all(folders, ids):
    return {"version": transformers.__version__} | {str(folder): use_and_listen(folder, ids) for folder in folders}


if __name__ == "__main__":
    print(json.dumps(load_all(sys.argv[2:], json.loads(sys.argv[1]))))
