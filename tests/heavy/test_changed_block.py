"""The change to the block that docs/change-the-model.md walks through, made in a copy of the sources."""

import json
import os
import subprocess

import pytest
from support.programs import ROOT
from support.results import checkpoint_weights, update_metrics
from support.small_run import CONFIG, SmallRun


def shell(command, folder, status=0):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert (result.returncode == 0) == (status == 0), result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_gate_has_right_gradients_trains_and_is_not_exported_as_a_llama(tmp_path):
    tree, config = tmp_path / "tree", tmp_path / "gated.json"
    shell(["git", "checkout-index", "--all", f"--prefix={tree}/"], ROOT)
    shell(["git", "apply", "examples/attention_gate.patch"], tree)
    mpi = os.environ["LMSUITE_MPIEXEC"].rpartition("mpiexec")[2]
    shell(["cmake", "-B", "build", "-DLMSUITE_CUDA=OFF", f"-DMPI_EXECUTABLE_SUFFIX={mpi}"], tree)
    config.write_text(json.dumps(CONFIG | {"attention_gate": True}))
    shell(["scripts/check-gradients.sh", config], tree)

    shell(["cmake", "--build", "build", "--parallel", "2", "--target", "lm-train", "lm-convert"], tree)
    small, programs = SmallRun(tmp_path), tree / "build/bin"
    shell([programs / "lm-train", *small.arguments(tmp_path / "run", {"model_config": config})], tree)
    losses = [line["loss"] for line in update_metrics(tmp_path / "run")]
    assert losses[-1] < losses[0] - 0.5
    assert checkpoint_weights(tmp_path / "run", 12)["model.layers.1.self_attn.g_proj.weight"].shape == (40, 40)
    assert "attention_gate differs" in shell([programs / "lm-train", *small.arguments(tmp_path / "run", {})], tree, 2)
    assert "attention_gate" in shell([programs / "lm-convert", tmp_path / "run", tmp_path / "export"], tree, 2)

    source = tree / "common/model/attention.c"
    source.write_text(source.read_text().replace("s * (1 - s)", "s"))
    assert "finite differences" in shell(["scripts/check-gradients.sh", config], tree, 1)
