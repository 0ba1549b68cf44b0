"""A reader that follows docs/formats.md can read what the programs write, and what the first release wrote."""

import json
import re
import struct

from support.programs import ROOT
from support.token_files import xxh3

TYPES = {dict: 0, list: 1, str: 2, int: 4, float: 4, type(None): 7}


def test_the_python_example_reads_the_first_run(checkout, monkeypatch):
    checkout.make_first_run({"lm-train": "--total_batch_size=1 --max_length=8 --eval_max_tokens=64 --threads=1"})
    monkeypatch.chdir(checkout.folder)
    found = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/formats.md").read_text(), re.DOTALL)[1], found)
    shown = json.loads(checkout.shell("lm-shard show --json data/first/train.h5").stdout)
    assert found["document"].tolist() == shown["ids"]
    assert found["query"].shape == (128, 128) and found["query"].any()


def json_hash(node, path=0):
    kind = (5 if node else 6) if isinstance(node, bool) else TYPES[type(node)]
    own = node.encode() if kind == 2 else struct.pack("<d", node + 0.0 if kind == 4 else 0)
    total = xxh3(own, (path + kind) % 2**64)
    if kind == 0:
        total += sum(json_hash(child, xxh3(key.encode(), path)) for key, child in node.items())
    elif kind == 1:
        total += sum(json_hash(child, xxh3(struct.pack("<Q", index), path)) for index, child in enumerate(node))
    return total % 2**64


def test_the_checksums_of_a_checkpoint_follow_from_the_page():
    state_path = ROOT / "tests/samples/run-v1/model_2/training_state.json"
    state = json.loads(state_path.read_text())
    stated = state.pop("checksum")
    assert f"{json_hash(state):016x}" == stated
    for name, checksum in state["checksums"].items():
        content = (state_path.parent / name).read_bytes()
        assert f"{json_hash(json.loads(content)) if name.endswith('.json') else xxh3(content):016x}" == checksum
