"""docs/large-models.md shows what --plan prints today, and its options for saving memory train."""

import json
import re

import pytest
from support.programs import ROOT, run
from support.results import saved_settings, update_metrics

PAGE = (ROOT / "docs/large-models.md").read_text()
FLOPS, NODES, RANKS_PER_NODE = 400e12, 8, 8
GALORE = "--optimizer galore_adamw --rank 512 --project_early"


def test_the_plans_are_as_shown_and_the_runs_train(checkout):
    checkout.make_first_run()
    printed = checkout.follow("docs/large-models.md", {}).stdout
    shown = re.findall(r"^```text\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)
    assert len(shown) == 2 and [line for line in "".join(shown).splitlines() if line not in printed] == []

    bf16, early = checkout.folder / "runs/bf16", checkout.folder / "runs/early"
    assert saved_settings(bf16)["options"]["grad_dtype"] == "bfloat16"
    assert ["projected_gradnorm" in line for line in update_metrics(early)] == [False, True, True, True]
    for folder in (bf16, early):
        assert update_metrics(folder)[-1]["loss"] < update_metrics(folder)[0]["loss"]


@pytest.mark.parametrize(("model", "mode", "shown"), re.findall(r"^\| (llama_\w+) \| (.*?) \| (.*) \|$", PAGE, re.M))
def test_the_scaling_table_follows_from_the_plan_and_its_assumptions(model, mode, shown):
    sequences, length = (512, 256) if model == "llama_1b" else (2048, 2048)
    words = f"--model_config {model} --total_batch_size {sequences} --max_length {length} --batch_size auto"
    words += f" --device_memory 80G --nodes {NODES} --ranks_per_node {RANKS_PER_NODE} --sharding {mode}"
    plan = json.loads(
        run("lm-train", "--plan", "--json", *re.sub("[`,]", "", words).replace("GaLore", GALORE).split()).stdout
    )

    between = plan["bytes_between_nodes"]
    (sending,) = {other["seconds_sending"] for other in plan["modes"] if other["bytes_between_nodes"] == between}
    alone = 6 * plan["parameters"] * sequences * length / FLOPS
    computing = alone / (NODES * RANKS_PER_NODE)
    speed_ups = dict.fromkeys(f"{alone / seconds:.0f}" for seconds in (computing + sending, max(computing, sending)))
    assert plan["fits"] and shown.split(" | ") == [
        f"{plan['micro_batches']} \N{MULTIPLICATION SIGN} {plan['batch_size']}",
        f"{plan['memory']['total'] / 1e9:.0f}",
        f"{between / RANKS_PER_NODE / 1e9:.1f}",
        f"{between / 1e9:.1f}",
        f"{computing:.2f}",
        f"{sending:.2f}",
        " to ".join(speed_ups),
    ]
