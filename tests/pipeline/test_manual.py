"""The commands of the README and the pipeline page run as they are written, and the manual's links lead somewhere."""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess

import pytest
from support.hub import Hub
from support.programs import BUILD, ENVIRONMENT, ROOT, run
from support.small_run import CONFIG, made_up_texts
from support.tensor_files import read_header
from support.tokenizing import json_lines

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT_RUN = "--num_training_steps=2 --warmup_steps=1 --total_batch_size=4 --max_length=32 --threads=1"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)


def follow(page, folder, more_options="", env=None):
    """Runs the page's sh blocks in one shell, in a stand-in for a built checkout, and returns their output.

    Each lm-train gets options at its end that cut it short, and is then checked without them. The scripts that would
    build or test only show their help.
    """
    for name in ("docs", "slurm"):
        (folder / name).symlink_to(ROOT / name)
    for script in ROOT.glob("scripts/*.sh"):
        write_script(folder / "scripts" / script.name, f"exec {shlex.quote(str(script))} --help")
    programs, record = folder / "build/bin", folder / "commands"
    launcher = shutil.which(os.environ.get("LMSUITE_MPIEXEC", "mpiexec"))
    write_script(programs / "mpiexec", f'exec {shlex.quote(launcher)} "$@"')
    trainer = f'{shlex.quote(str(BUILD / "bin/lm-train"))} "$@" {SHORT_RUN} {more_options}'
    write_script(programs / "lm-train", f'echo "${{*@Q}}" >>{record.name}; exec {trainer}')
    for name in ("lm-tokenize", "lm-shard", "lm-eval", "lm-convert"):
        (programs / name).symlink_to(BUILD / "bin" / name)

    commands = "".join(re.findall(r"^```sh\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE))
    environment = ENVIRONMENT | {"LMSUITE_SITE": "", "OMP_NUM_THREADS": "1"} | (env or {})
    options = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "errors": "replace", "timeout": 900}
    result = subprocess.run(["bash", "-euxo", "pipefail", "-c", commands], capture_output=True, **options)
    assert result.returncode == 0, result.stderr
    for line in set(record.read_text().splitlines()):
        run("lm-train", *shlex.split(line), "--print_options", cwd=folder)
    return result.stdout


def embedding_rows(export):
    assert (export / "tokenizer.json").exists()
    return read_header(export / "model.safetensors")[0]["model.embed_tokens.weight"]["shape"][0]


def test_the_readme(tmp_path):
    output = follow("README.md", tmp_path)
    assert "usage: scripts/demo.sh" in output and "\nA checkpoint" in output
    assert embedding_rows(tmp_path / "runs/first/export") == 257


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


def test_the_pipeline_page(hub, tmp_path):
    vocabulary = json.loads((ROOT / "configs/llama_60m.json").read_text())["vocab_size"]
    (tmp_path / "tiny.json").write_text(json.dumps(CONFIG | {"vocab_size": vocabulary}))
    output = follow("docs/pipeline.md", tmp_path, "--model_config=tiny.json", hub)
    assert "perplexity" in output and "The history of" in output
    assert "galore" in (tmp_path / "runs/curves.html").read_text()
    assert embedding_rows(tmp_path / "runs/adamw/export") == vocabulary


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_of(page):
    """The file and the anchor of each link that stays within the checkout."""
    targets = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in targets]


def anchors_of(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page.name, *link) for page in PAGES for link in links_of(page)]
    assert len(links) > 100
    assert [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors_of(link[1]))] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links_of(PAGES[0])}
