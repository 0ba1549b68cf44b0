"""The job scripts with the site file's DATASET, against a stand-in for the hub, and with hub names."""

import io
import json
import shutil

import h5py
import pyarrow
import pyarrow.parquet
import pytest
from support.hub import Hub
from support.hub_cache import only, put_in_cache
from support.manual import commands_of
from support.programs import run
from support.results import update_metrics
from support.small_run import folder_bytes, made_up_texts
from support.small_tokenizers import save_tokenizer

FINEWEB = "HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet"
TOP = "/datasets/HuggingFaceFW/fineweb-edu/resolve/main"
SAMPLE = [f"sample/10BT/00{number}_00000.parquet" for number in (2, 0, 1)]
OTHERS = ["README.md", ".gitattributes", "sample/100BT/000_00000.parquet", "sample/10BT/notes.txt"]
OTHERS += ["data/CC-1/000.parquet", "data/CC-2/000.parquet", 'data/CC-2/a "b" #é%.parquet']


def parquet_file(seed):
    file, texts = io.BytesIO(), [f"{seed} {i} {text}" for i, text in enumerate(made_up_texts(100, seed))]
    pyarrow.parquet.write_table(pyarrow.table({"id": range(100), "text": texts}), file, row_group_size=30)
    return file.getvalue()


FILES = {path: parquet_file(seed) for seed, path in enumerate([*SAMPLE, *OTHERS])}


@pytest.fixture
def hub(login_node):
    with Hub({f"{TOP}/{path}": content for path, content in FILES.items()}) as server:
        login_node.environment["HF_ENDPOINT"] = server.url
        login_node.set(commands_of("docs/cluster.md", "tests/slurm/test_other_dataset.py"))
        login_node.replace_program("sleep", "true")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("sample/10BT/*.parquet", {path: path for path in SAMPLE}),
        (SAMPLE[0], {SAMPLE[0]: SAMPLE[0]}),
        ("data/**/*", {f"data/{path[5:].replace('/', '--')}": path for path in OTHERS[4:]}),
        ("*/CC-[2-9]/0*", {"data--CC-2--000.parquet": OTHERS[5]}),
    ],
)
def test_a_pattern_picks_the_files(login_node, hub, pattern, wanted):
    login_node.set(DATASET=f"HuggingFaceFW/fineweb-edu/{pattern}")
    hub.faults["GET", "tree"] = ["busy", "page"]
    login_node.run("download.sh")
    assert folder_bytes(login_node.data / "HuggingFaceFW--fineweb-edu") == {n: FILES[p] for n, p in wanted.items()}
    assert "are there" in login_node.run("pipeline.sh", "--dry_run").stderr


def test_a_subset_is_noticed_and_grows(login_node, hub):
    raw = login_node.data / "HuggingFaceFW--fineweb-edu/sample/10BT"
    assert "first 2 of the 3 files" in login_node.run("download.sh", "--train_files=2").stderr
    assert set(folder_bytes(raw)) == {"000_00000.parquet", "001_00000.parquet"}
    assert "warning" in login_node.run("pipeline.sh", "--dry_run").stderr
    login_node.set(DATASET=FINEWEB.replace("*", "00*"))
    assert login_node.run("pipeline.sh").stdout.split() == ["1", "2", "3"]
    assert len(folder_bytes(raw)) == 3
    hub.requests.clear()
    assert "warning" not in login_node.run("pipeline.sh").stderr and not hub.requests


@pytest.mark.parametrize(
    ("dataset", "status", "saying"),
    [
        ("HuggingFaceFW/fineweb-edu", 2, "OWNER/NAME/PATTERN"),
        ("HuggingFaceFW/fineweb-edu/../../*", 2, "OWNER/NAME/PATTERN"),
        (FINEWEB.replace("parquet", "json"), 2, "correct the pattern"),
        (FINEWEB.replace("edu", "edu@v9"), 1, "check DATASET"),
    ],
)
def test_a_wrong_dataset(login_node, hub, dataset, status, saying):
    login_node.set(DATASET=dataset)
    (message,) = login_node.run("pipeline.sh", status=status).stderr.splitlines()
    assert saying in message and not login_node.submitted()


def test_from_the_hub_to_the_export(login_node, hub, cluster, tmp_path):
    """The cluster has no network, so the download is made outside it."""
    site, cache = login_node, tmp_path / "cache"
    site.environment |= only(HF_HUB_CACHE=cache)
    site.set(TOKENIZER="lab/tok", CPU_JOB=["--cpus-per-task=1"])
    assert "hf download lab/tok" in site.run("pipeline.sh", status=2).stderr and not hub.requests
    put_in_cache(cache, "lab/tok", save_tokenizer(tmp_path / "tok", "t5"))
    site.run("download.sh")
    site.cluster = cluster
    (site.folder / "stand-ins/sbatch").unlink()
    (site.folder / "stand-ins/sleep").unlink()
    for job in site.jobs_of("pipeline.sh"):
        job.expect_end()
    save_dir = site.runs / "small"
    assert len(update_metrics(save_dir)) == 6 and (save_dir / "evaluation.json").exists()
    with h5py.File(site.data / "train.h5") as train, h5py.File(site.data / "validation.h5") as validation:
        counts = [len(split["document_offsets"]) - 1 for split in (train, validation)]
    assert sum(counts) == 300 and 0 < counts[1] < 10

    # Both splits come out the same again, and need no cache.
    shutil.rmtree(cache)
    data = folder_bytes(site.data)
    for path in [site.data / "train.h5", *site.data.glob("train-*.bin")]:
        path.unlink()
    (job,) = site.jobs_of("pipeline.sh", "--data_only")
    job.expect_end()
    assert folder_bytes(site.data) == data

    put_in_cache(cache, "lab/model", save_dir / "export")
    before = folder_bytes(cache)
    for script in ("evaluate.sh", "convert.sh"):
        assert "hf download lab/other" in site.run(script, "lab/other", status=2).stderr
        site.jobs_of(script, "lab/model")[0].expect_end()
    assert json.loads((site.runs / "lab--model/evaluation.json").read_text())["tokens"] > 0
    run("lm-tokenize", "encode", "--tokenizer", site.runs / "lab--model/export", "a")
    assert folder_bytes(cache) == before

    site.set(DATASET="")
    for script in ("pipeline.sh", "pretrain.sh"):
        assert f"was made from {FINEWEB}, not C4" in site.run(script, "--lr=1e-4", status=2).stderr
