"""The commands of docs/add-an-optimizer.md and docs/change-the-model.md change, build and test a copy of the sources.

Only the training runs are cut short. tests/manual/ follows the same pages without building.
"""

import json
import os
import subprocess
import sys

import pytest
from support.manual import SHORT_RUN, blocks_of, commands_of
from support.programs import ENVIRONMENT, ROOT
from support.results import checkpoint_state, checkpoint_weights, update_metrics
from support.small_run import CONFIG, SmallRun

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")

PROGRAMS = "lm-tokenize lm-shard lm-train lm-eval lm-convert lm-sweep"
SHORTENED = f"""
lm-train() {{ command lm-train "$@" {SHORT_RUN}; }}
lm-sweep() {{ command lm-sweep "$@" {SHORT_RUN}; }}
"""


def shell(command, folder, status=0):
    environment = ENVIRONMENT | {"LMSUITE_PYTHON": sys.executable, "LMSUITE_FULL": "", "PATH": path_of(folder)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, errors="replace", check=False)
    assert (result.returncode == 0) == (status == 0), result.stdout + result.stderr
    return result.stdout + result.stderr


def path_of(tree):
    return f"{tree}/build/bin:{os.environ['PATH']}"


def follow(commands, tree):
    return shell(["bash", "-euxo", "pipefail", "-c", SHORTENED + commands], tree)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A built copy of the sources, in which the README's first run has been made."""
    tree = tmp_path_factory.mktemp("tree")
    shell(["git", "checkout-index", "--all", f"--prefix={tree}/"], ROOT)
    mpi = os.environ["LMSUITE_MPIEXEC"].rpartition("mpiexec")[2]
    shell(["cmake", "-B", "build", "-DLMSUITE_CUDA=OFF", f"-DMPI_EXECUTABLE_SUFFIX={mpi}"], tree)
    shell(["cmake", "--build", "build", "--parallel", "2", "--target", *PROGRAMS.split()], tree)
    follow("".join(block.commands for block in blocks_of("README.md") if "/first" in block.commands), tree)
    return tree


def test_the_example_optimizer_is_built_checked_and_tuned(tree):
    output = follow(commands_of("docs/add-an-optimizer.md"), tree)
    assert "square_avg" in checkpoint_state(tree / "runs/rmsprop", 2)["lm_head.weight"]
    assert "100% tests passed" in output
    assert all(len(list(tree.glob(f"runs/tuning/{name}-*-seed2"))) == 1 for name in ("adamw", "rmsprop"))


def test_the_example_form_has_right_gradients_trains_and_is_exported(tree):
    follow(commands_of("docs/change-the-model.md"), tree)
    assert "model.layers.0.mlp.up_proj.row_scale" in checkpoint_weights(tree / "runs/scaled", 2)
    assert (tree / "runs/scaled/export/model.safetensors").exists()


def test_the_gate_has_right_gradients_trains_and_is_not_exported_as_a_llama(tree, tmp_path):
    follow(commands_of("docs/change-the-model.md", run_by="tests/heavy/test_changed_sources.py"), tree)
    assert "model.layers.1.self_attn.g_proj.weight" in checkpoint_weights(tree / "runs/gated", 2)

    small, config = SmallRun(tmp_path), tmp_path / "gated.json"
    config.write_text(json.dumps(CONFIG | {"attention_gate": True}))
    shell(["lm-train", *small.arguments(tmp_path / "run", {"model_config": config})], tree)
    losses = [line["loss"] for line in update_metrics(tmp_path / "run")]
    assert losses[-1] < losses[0] - 0.5
    assert checkpoint_weights(tmp_path / "run", 12)["model.layers.1.self_attn.g_proj.weight"].shape == (40, 40)
    assert "attention_gate differs" in shell(["lm-train", *small.arguments(tmp_path / "run", {})], tree, 2)
    assert "attention_gate" in shell(["lm-convert", tmp_path / "run", tmp_path / "export"], tree, 2)

    source = tree / "common/model/attention.c"
    right = source.read_text()
    source.write_text(right.replace("s * (1 - s)", "s"))
    assert "finite differences" in shell(["scripts/check-gradients.sh", config], tree, 1)
    source.write_text(right)
