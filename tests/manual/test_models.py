"""The commands of docs/models.md run as they are written, with a small model in place of the published one."""

import json

import numpy as np
from safetensors.numpy import load_file
from support.foreign_tokens import write_parquet
from support.hub import ModelHub
from support.programs import run
from support.tensor_files import read_header
from support.token_files import texts

# The runs keep their numbers of steps, because the page names their checkpoints.
SMALL_STEPS = "--total_batch_size=1 --max_length=8 --threads=1"
QUERY = "model.layers.0.self_attn.q_proj.weight"


def test_models_come_in_and_go_out(checkout, small):
    folder = checkout.folder
    checkout.make_first_run()
    write_parquet(folder / "corpus/part-0.parquet", text=texts("web", 200))
    small.train(folder / "source", stop_after=1, status=75)
    run("lm-convert", folder / "source", folder / "published")
    with ModelHub({"HuggingFaceTB/SmolLM2-135M": folder / "published"}) as hub:
        checkout.follow("docs/models.md", {"lm-train": SMALL_STEPS}, hub.connect(checkout))
        hub.shutdown()

    def config(path):
        return json.loads((folder / path / "config.json").read_text())

    def exported_query(path):
        run("lm-convert", folder / path, folder / "scratch")
        return load_file(folder / "scratch/model.safetensors")[QUERY]

    assert config("export")["architectures"] == ["Qwen3ForCausalLM"]
    assert read_header(folder / "export/model.safetensors")[0][QUERY]["dtype"] == "BF16"
    assert config("runs/smol/model_1000")["hidden_size"] == config("published")["hidden_size"]

    queries = [exported_query(f"runs/mine/model_{step}") for step in (100, 150, 200)]
    np.testing.assert_allclose(exported_query("export-mean"), np.mean(queries, 0, np.float64), rtol=1e-6)
    assert np.linalg.matrix_rank(exported_query("runs/lora") - queries[-1], tol=1e-6) == 8
