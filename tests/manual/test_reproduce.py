"""The commands from C4 to a paper's row run as they are written, against a stand-in for the hub."""

import gzip
import json
import re

import pytest
from support.hub import Hub
from support.manual import SHORT_RUN, fenced
from support.programs import ROOT
from support.results import resolved_options, saved_settings
from support.small_run import CONFIG, made_up_texts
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


def test_c4_becomes_two_rows_of_the_table(hub, checkout):
    folder = checkout.folder
    vocabulary = json.loads((ROOT / "configs/llama_60m.json").read_text())["vocab_size"]
    (folder / "tiny.json").write_text(json.dumps(CONFIG | {"vocab_size": vocabulary}))
    result = checkout.follow("docs/reproduce.md", {"lm-train": f"{SHORT_RUN} --model_config=tiny.json"}, hub)
    assert re.search(r"^Method +Perplexity +Published-style +Optimizer state$", result.stdout, re.MULTILINE)
    assert "galore" in (folder / "runs/curves.html").read_text()
    assert "token files need no loader processes" in result.stderr

    recipe, pasted = (saved_settings(folder / "runs" / name)["options"] for name in ("galore", "pasted"))
    for name in ("optimizer", "lr", "rank", "galore_scale", "update_proj_gap", "layout"):
        assert pasted[name] == recipe[name], name


def test_the_recipe_file_is_accepted(tmp_path):
    (text,) = fenced("docs/reproduce.md", "json")
    (tmp_path / "mine.json").write_text(text)
    assert resolved_options("--recipe", tmp_path / "mine.json")["optimizer"] == "muon"
