"""The page leads from Parquet files to a tuned comparison of two optimizers."""

import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq

SHORTER = {"lm-sweep": "--num_training_steps=4 --warmup_steps=1 --max_length=32 --eval_max_tokens=512"}


def test_the_page(checkout, shared):
    folder = checkout.folder
    with gzip.open(shared / "data/c4/c4-train.00000-of-00001.json.gz") as lines:
        texts = [json.loads(next(lines))["text"] for _ in range(200)]
    (folder / "corpus").mkdir()
    for part in range(2):
        pq.write_table(pa.table({"text": texts[part::2]}), folder / f"corpus/part-{part}.parquet")

    result = checkout.follow("docs/compare.md", SHORTER)
    for method in ("adamw", "lion"):
        assert re.search(rf" {method} +[\d.e-]+ +3 .* ± ", result.stdout), result.stdout
        assert len(list(folder.glob(f"runs/study/{method}-*-seed1"))) >= 3
        assert len(list(folder.glob(f"runs/study/{method}-*-seed3"))) == 1
    results = folder / "results/study"
    assert all((results / name).exists() for name in ("table.tex", "figures/loss.svg", "curves.html"))
    assert r"\toprule" in (results / "paper.tex").read_text() and "Lion" in (results / "paper/loss.svg").read_text()
    assert len(list(results.glob("paper/*.svg"))) == 6
    assert set(checkout.run_python("docs/compare.md")["curves"].method) == {"adamw", "lion"}

    # The command line and the study file each list the same twelve runs, and start none.
    due = re.findall(r"runs/wider/\S+", result.stdout + result.stderr)
    assert len(due) == 24 and due[:12] == due[12:] and not (folder / "runs/wider").exists()
