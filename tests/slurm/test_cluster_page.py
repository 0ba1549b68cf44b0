"""The commands of docs/cluster.md run as they are written on a real SLURM, with a tiny model on CPUs."""

import json
import shlex

import pytest
from support.manual import blocks_of
from support.results import saved_settings
from support.slurm_site import SMALL_OPTIONS, SRUN_OPTIONS

# The reader lets one block's jobs end before typing the next.
WAIT = "while [[ -n $(squeue --noheader) ]]; do sleep 0.2; done\n"


@pytest.fixture
def site(site):
    """The page's site file stays as it is written, so the test's own settings go into slurm/site.sh."""
    site.data = site.folder / "data"
    site.write_c4(train_files=2)
    short = [f"--{name}={value}" for name, value in SMALL_OPTIONS.items()]
    with (site.scripts / "site.sh").open("a") as file:
        print(f"TOKENIZER=bytes SRUN_OPTIONS=({shlex.join(SRUN_OPTIONS)})", file=file)
        print(f"TRAIN_OPTIONS+=(--device=cpu --model_config=model.json --rank=4 {shlex.join(short)})", file=file)
    site.environment["LMSUITE_SITE"] = ""
    for name in ("gpu", "cpu"):
        site.command("scontrol", "create", f"PartitionName={name}", "Nodes=ALL")
    yield site
    site.cluster.cancel_all()
    for name in ("gpu", "cpu"):
        site.command("scontrol", "delete", f"PartitionName={name}")


def test_c4_becomes_trained_and_exported_models(site):
    blocks = [block.commands for block in blocks_of("docs/cluster.md") if block.run_by.endswith("test_cluster_page.py")]
    result = site.command("bash", "-euo", "pipefail", "-c", WAIT.join(blocks))
    assert result.stderr.count("would run: sbatch") == 3
    assert result.stdout.count("starts from step 0") == 2 and "error" not in result.stdout, result.stdout

    jobs = site.command("squeue", "--noheader", "--states=all", "--partition=gpu,cpu", "--format=%j %P %a %T").stdout
    expected = {"tokenize cpu", "shard cpu", "pretrain gpu", "evaluate gpu", "convert cpu"}
    assert set(jobs.splitlines()) == {f"{job} abc COMPLETED" for job in expected}
    for name, optimizer in (("full_rank_60m", "adamw"), ("galore_60m", "galore_adamw")):
        run = site.folder / "runs" / name
        assert (saved_settings(run)["ranks"], saved_settings(run)["options"]["optimizer"]) == (4, optimizer)
        assert (run / "export/model.safetensors").exists()
        assert json.loads((run / "evaluation.json").read_text())["perplexity"] > 1
    assert json.loads((site.folder / "runs/full_rank_60m/evaluations.jsonl").read_text())["update_step"] == 6
    assert "bfloat16" in (site.folder / "exports/bf16/config.json").read_text()
