"""usage: python -m bench.pytorch_inference MODEL_FOLDER

transformers' side of eval_speed.py, in fp32. It answers each line of JSON on standard input with one of its own.
"""

import json
import sys
import time

import torch
import transformers
from bench.pytorch_trainer import padded_batch, stream_batch


def score(model, sequences, layout, length):
    """One batch, padded to full rows as in the papers' evaluation."""
    batch = (padded_batch if layout == "pad" else stream_batch)(sequences, length)
    return {"loss": model(**batch, use_cache=False).loss.item()}


def generate(model, prompt, count):
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return {"ids": output[0, len(prompt) :].tolist()}


@torch.inference_mode()
def main():
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig()
    score(model, [[1] * 65], "stream", 64)  # these two warm it up
    generate(model, [1], 2)
    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    print(json.dumps(f"{versions}, {model.config._attn_implementation} attention"), flush=True)
    for task, arguments in map(json.loads, sys.stdin):
        start = time.perf_counter()
        result = {"score": score, "generate": generate}[task](model, *arguments)
        print(json.dumps(result | {"seconds": time.perf_counter() - start}), flush=True)


if __name__ == "__main__":
    main()
