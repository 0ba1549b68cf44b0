"""The commands from C4 to an exported model run as they are written, against a stand-in for the hub."""

import gzip
import json

import pytest
from support.hub import Hub
from support.manual import SHORT_RUN
from support.programs import ROOT
from support.small_run import CONFIG, made_up_texts
from support.tensor_files import read_header
from support.tokenizing import json_lines


@pytest.fixture
def hub(shared):
    """T5's own tokenizer, and a few documents in each of C4's files."""
    names = [f"c4-train.{number:05}-of-01024" for number in range(15)] + ["c4-validation.00000-of-00008"]
    files = {
        f"/datasets/allenai/c4/resolve/main/en/{name}.json.gz": gzip.compress(json_lines(made_up_texts(10, seed)))
        for seed, name in enumerate(names)
    }
    files["/google-t5/t5-base/resolve/main/tokenizer.json"] = (shared / "tokenizers/t5/tokenizer.json").read_bytes()
    with Hub(files) as server:
        yield {"HF_ENDPOINT": server.url, "HF_TOKEN": "", "no_proxy": "*"}
        server.shutdown()


def test_c4_becomes_an_exported_model(hub, checkout):
    folder = checkout.folder
    vocabulary = json.loads((ROOT / "configs/llama_60m.json").read_text())["vocab_size"]
    (folder / "tiny.json").write_text(json.dumps(CONFIG | {"vocab_size": vocabulary}))
    output = checkout.follow("docs/pipeline.md", {"lm-train": f"{SHORT_RUN} --model_config=tiny.json"}, hub).stdout
    assert "perplexity" in output and "The history of" in output
    assert "galore" in (folder / "runs/curves.html").read_text()
    tensors = read_header(folder / "runs/adamw/export/model.safetensors")[0]
    assert tensors["model.embed_tokens.weight"]["shape"][0] == vocabulary
