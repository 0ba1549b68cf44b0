"""A whole study on real C4, and what it must leave behind. The tests run it on this machine and on SLURM."""

import csv
import gzip
import json
import subprocess
from itertools import islice
from xml.etree import ElementTree

from support.programs import FULL, run
from support.results import saved_settings
from support.small_run import CONFIG, metrics

METHODS = {"adamw": "lr", "muon": "muon_lr", "galore_adamw": "lr"}


def final_loss(save_dir):
    if "diverged_after" in saved_settings(save_dir):
        return float("inf")
    return [line["eval_loss"] for line in metrics(save_dir) if "eval_loss" in line][-1]


def grid_of(runs, name, main_lr="lr", seed=1):
    """Maps each learning rate, in ascending order, to its run's loss."""
    folders = runs.glob(f"{name}-{main_lr}*-seed{seed}")
    return dict(sorted((saved_settings(folder)["options"][main_lr], final_loss(folder)) for folder in folders))


def check_tuned(runs, name, main_lr="lr", other_seeds=(2,)):
    grid = grid_of(runs, name, main_lr)
    best = min(grid, key=grid.get)
    assert min(grid) < best < max(grid), grid
    for seed in other_seeds:
        assert list(grid_of(runs, name, main_lr, seed)) == [best]
    return best


def write_c4_study(folder, shared, methods):
    """Gives the study file's name. Under --full, the first grid of AdamW lies below its best."""
    for split in ("train", "validation"):
        with gzip.open(min((shared / "data/c4").glob(f"*{split}*.json.gz"))) as documents:
            (folder / f"{split}.jsonl").write_bytes(b"".join(islice(documents, 1000 if FULL else 60)))
        run("lm-tokenize", "--tokenizer", "bytes", "--output", folder, folder / f"{split}.jsonl")
    (folder / "tiny.json").write_text(json.dumps(CONFIG))
    options = {"model_config": "tiny.json", "data_path": "train.bin", "val_data_path": "validation.bin", "threads": 1}
    options |= {"layout": "pack", "max_length": 32, "total_batch_size": 4, "eval_max_tokens": 2000}
    options |= {"num_training_steps": 100 if FULL else 10, "warmup_steps": 2, "eval_every": 5}
    own = {
        "adamw": {"lrs": [1e-5, 1e-4, 1e-3] if FULL else [1e-3, 1e-2, 1e-1]},
        "muon": {"options": {"lr": 0.003}},
        "galore_adamw": {"lrs": [0.03], "options": {"rank": 8}},
    }
    study = {"options": options, "methods": [{"name": name} | own[name] for name in methods]}
    (folder / "c4.json").write_text(json.dumps(study | {"tune": True, "seeds": [1, 2]}))
    return "c4.json"


def check_c4_study(folder, runs, methods):
    results = folder / "results/c4"
    rows = (results / "table.tex").read_text().splitlines()
    for name in methods:
        check_tuned(runs, name, METHODS[name])
    assert sum(r"\pm" in row for row in rows) == len(methods), rows
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table.tex}\end{document}"
    (results / "paper.tex").write_text(document)
    latex = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=results, capture_output=True, input=b"")
    assert latex.returncode == 0 and (results / "paper.pdf").exists(), latex.stdout
    for figure in ("perplexity", "perplexity_by_lr"):
        labels = "".join(ElementTree.parse(results / f"figures/{figure}.svg").getroot().itertext())
        assert all(name in labels for name in methods), labels
    with (results / "curves.csv").open() as curves:
        assert len(list(csv.DictReader(curves))) >= 2 * 10 * len(methods)
