"""PyTorch's side of the benchmarks: transformers' LLaMA, eager as in the reference trainers or compiled, or the
tuned model of pytorch_strongest.py."""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers
from bench.pytorch_strongest import StrongestLlama
from torch.nn.functional import cross_entropy, pad, scaled_dot_product_attention
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

IGNORED = -100


def initialise(arguments):
    torch.manual_seed(0)
    with torch.device(arguments.device):
        model = LlamaForCausalLM(LlamaConfig.from_json_file(arguments.config))
    model.to(getattr(torch, arguments.dtype)).save_pretrained(arguments.folder)
    return {
        "versions": f"PyTorch {torch.__version__}, transformers {transformers.__version__}",
        "attention": model.config._attn_implementation,
    }


def padded_batch(sequences, length):
    labels = torch.tensor([sequence + [IGNORED] * (length - len(sequence)) for sequence in sequences])
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != IGNORED).long(), "labels": labels}


def stream_batch(sequences, length):
    tokens = torch.tensor(sequences)
    inputs, targets = tokens[:, :length].contiguous(), tokens[:, 1:].contiguous()
    return {"input_ids": inputs, "labels": inputs, "shift_labels": targets}


def eager_loss(model):
    return lambda batch, targets: model(**batch, num_items_in_batch=targets, use_cache=False).loss


def causal_attention(module, query, key, value, attention_mask, scaling, **_):
    """Padding trails, so no mask is needed. transformers would make one when compiled, and lose flash attention."""
    grouped = key.shape[1] != query.shape[1]
    out = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=grouped)
    return out.transpose(1, 2), None


def compiled_loss(model):
    """Layer by layer, so that one compiled layer serves them all. With fullgraph, nothing falls back to eager."""
    AttentionInterface.register("causal", causal_attention)
    model.set_attn_implementation("causal")
    for module in [*model.model.layers, model.model.norm]:
        module.compile(fullgraph=True, dynamic=False)

    @torch.compile(fullgraph=True, dynamic=False)
    def summed_loss(hidden, next_ids):
        return cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), next_ids.flatten(), reduction="sum")

    def loss(batch, targets):
        hidden = model.model(batch["input_ids"], use_cache=False).last_hidden_state
        shifted = batch.get("shift_labels")
        next_ids = pad(batch["labels"][:, 1:], (0, 1), value=IGNORED) if shifted is None else shifted
        return summed_loss(hidden, next_ids) / targets

    return loss


def strongest_loss(model):
    return lambda batch, targets: model(batch["input_ids"], batch["shift_labels"]) / targets


def train(arguments):
    job = json.loads(arguments.job.read_text())
    device, compiled, size = job["device"], job["compiled"], job["batch_size"]
    torch.set_num_threads(job["threads"])
    model = LlamaForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"])).to(device).train()
    if job.get("strongest"):
        model = StrongestLlama(model, job["max_length"])
        model.compile_parts()
        loss_of, attention = strongest_loss(model), model.attention_backend
    else:
        loss_of, attention = (compiled_loss if compiled else eager_loss)(model), None
    settings = {"lr": job["lr"], "weight_decay": job["weight_decay"]}
    optimizer = torch.optim.AdamW(model.parameters(), **settings, fused=True if compiled else None)
    make_batch = {"pad": padded_batch, "stream": stream_batch}[job["layout"]]

    losses, seconds = [], []
    for sequences in job["updates"]:
        # Not timed: in a real run, a loader's workers would have done this meanwhile.
        targets = sum(len(sequence) - 1 for sequence in sequences)
        batches = [make_batch(sequences[at : at + size], job["max_length"]) for at in range(0, len(sequences), size)]
        batches = [{name: tensor.to(device) for name, tensor in batch.items()} for batch in batches]

        start, loss = time.perf_counter(), 0.0
        for batch in batches:
            part = loss_of(batch, targets)
            part.backward()
            loss += part.detach()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # this waits for the device, the optimizer's step included
        seconds.append(time.perf_counter() - start)
    device_bytes = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    return {"losses": losses, "seconds": seconds, "device_bytes": device_bytes, "attention": attention}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("initialise", help="save random weights, and describe the model")
    command.add_argument("config", type=Path)
    command.add_argument("folder", type=Path)
    command.add_argument("--device", default="cpu")
    command.add_argument("--dtype", default="float32")
    command.set_defaults(action=initialise)
    command = commands.add_parser("train", help="run the steps of a job file, and time each")
    command.add_argument("job", type=Path)
    command.set_defaults(action=train)
    arguments = parser.parse_args()
    print(json.dumps(arguments.action(arguments)))


if __name__ == "__main__":
    main()
