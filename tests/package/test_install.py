"""Installed by CMake, from each package and from a fresh clone, lmsuite needs nothing of its checkout.

The installed copies run in a mount namespace that hides the checkout and the build.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.help_text import PROGRAMS, every_command
from support.installing import away_from_the_checkout, call, follow_the_page, install, install_from_a_clone, lacks, pack
from support.programs import BUILD, FULL, ROOT
from support.small_run import made_up_texts
from support.tables import ARROW_MODULE, needs_module, write_parquet
from support.tokenizing import byte_ids, json_lines, read_documents

MODULE = "lib/lmsuite-cuda.so"
TINY = ["--embeddings_dims=32", "--no_of_decoder_layers=1", "--vocab_size=257", "--rank=4"]
SHORT = ["--max_length=32", "--total_batch_size=4", "--num_training_steps=4", "--warmup_steps=1", "--threads=1"]


@pytest.fixture(scope="module")
def deb(tmp_path_factory):
    if not shutil.which("dpkg-shlibdeps"):
        lacks("dpkg-dev")
    return pack("DEB", tmp_path_factory.mktemp("deb"), "lmsuite_*.deb")


@pytest.fixture(scope="module", params=["cmake", "tar", "deb", *(["clone"] if FULL else [])])
def copy(request, tmp_path_factory):
    """A prefix, and whether it should have the CUDA module."""
    folder = tmp_path_factory.mktemp(request.param)
    prefix = folder / "an install"
    if request.param == "cmake":
        plan = follow_the_page(["cmake --install", "bash-completion"], folder, folder / "a home").stdout
        assert "peak memory" in plan
        (folder / "a home/opt/lmsuite").rename(prefix)
    elif request.param == "tar":
        # The packager's strict umask must not reach the package.
        follow_the_page(["cpack"], folder, folder / "a home", umask=0o077)
        (unpacked,) = folder.glob("a home/opt/lmsuite-*")
        unpacked.rename(prefix).chmod(0o755)
    elif request.param == "deb":
        call("dpkg-deb", "--extract", request.getfixturevalue("deb"), folder / "root")
        assert os.listdir(folder / "root") == ["usr"]
        (folder / "root/usr").rename(prefix)
    else:
        install_from_a_clone(prefix, folder / "a clone")
    return prefix, request.param != "clone" and (BUILD / MODULE).exists()


def files_in(folder, pattern="**/*"):
    return {str(path.relative_to(folder)) for path in folder.glob(pattern) if path.is_file()}


def test_it_holds_these_files_and_no_others(copy):
    prefix, has_module = copy
    expected = {f"{folder}/{name}" for folder in ("bin", "share/bash-completion/completions") for name in PROGRAMS}
    expected |= {f"share/man/man1/{command.replace(' ', '-')}.1" for command in every_command()}
    expected |= {f"share/lmsuite/{name}" for name in files_in(ROOT, "configs/**/*.json") | files_in(ROOT, "slurm/*.sh")}
    expected |= {f"share/lmsuite/{name}" for name in files_in(ROOT, "upload/*.py")}
    documents = {"README.md", "CHANGELOG.md", "LICENSE"} | files_in(ROOT, "docs/**/*") | files_in(ROOT, "examples/**/*")
    expected |= {f"share/doc/lmsuite/{name}" for name in documents}
    arrow = files_in(prefix, "lib/lmsuite-arrow/*")
    if arrow:  # They come from a wheel, and so do their notices.
        assert sorted(Path(name).name.partition(".")[0] for name in arrow) == ["libarrow", "libparquet"]
        expected |= arrow | {f"share/doc/lmsuite/arrow/{name}.txt" for name in ("LICENSE", "NOTICE")}
    expected |= files_in(BUILD, ARROW_MODULE)
    assert files_in(prefix) == expected | {"share/man/man7/lmsuite.7"} | ({MODULE} if has_module else set())


def test_every_user_can_read_it_and_none_can_change_it(copy):
    prefix, _ = copy
    for path in prefix.rglob("*"):
        runs = path.is_dir() or path.parent.name == "bin" or path.read_bytes().startswith(b"#!")
        allowed = [0o644, 0o755] if path.suffix == ".so" else [0o755 if runs else 0o644]  # distributions differ
        assert path.lstat().st_mode & 0o7777 in allowed, path


def test_the_pipeline_runs_through_links_and_resumes_after_a_move(copy, tmp_path):
    prefix = Path(shutil.copytree(copy[0], tmp_path / "first place"))
    links, launch = tmp_path / "my links", [os.environ.get("LMSUITE_MPIEXEC", "mpiexec"), "-n", 2]

    def link_programs():
        shutil.rmtree(links, ignore_errors=True)
        links.mkdir()
        for program in PROGRAMS:
            (links / program).symlink_to(prefix / "bin" / program)

    def run(*words, status=0):
        path = {"PATH": f"{links}:{os.environ['PATH']}"}
        return call(*away_from_the_checkout(), *words, status=status, env=path, cwd=tmp_path).stdout

    def model_of(*words):
        return json.loads(run("lm-train", *words, "--total_batch_size=4", "--print_options"))["model_config"]

    link_programs()
    (tmp_path / "text.jsonl").write_bytes(json_lines(made_up_texts(80, 1)))
    run("lm-tokenize", "--tokenizer", "bytes", "--output", "tokens", "text.jsonl")
    run("lm-shard", "--output", "data/train.h5", "tokens/text.bin")
    train = ["lm-train", "--recipe", "galore_60m", *TINY, *SHORT, "--data_path", "data/train.h5", "--save_dir", "run"]
    run(*train, "--stop_after=2", status=75)

    prefix = prefix.rename(tmp_path / "it's [the] $install")
    link_programs()
    run(*launch, *train)
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["update_step"] for line in lines if "loss" in line] == [1, 2, 3, 4]
    run("lm-convert", "run", "export")
    scoring = ["--data_path", "data/train.h5", "--max_length=32", "--threads=1", "--json"]
    ours, exported = (json.loads(run("lm-eval", "--checkpoint", name, *scoring))["loss"] for name in ("run", "export"))
    assert 0 < ours < 5.549 and abs(ours - exported) < 1e-4  # ln 257, the loss of a model that has learnt nothing

    stock = prefix / "share/lmsuite/configs"
    assert model_of("--recipe", "apollo_130m") == str(stock / "llama_130m.json")
    assert model_of("--model_config", "llama_9m") == str(stock / "llama_9m.json")
    listed = {line.split()[0] for line in run("lm-train", "--list_recipes").splitlines()}
    assert listed == {path.stem for path in (ROOT / "configs/recipes").glob("*.json")}


def test_it_reads_parquet_with_libraries_that_outlive_the_checkout(copy, tmp_path):
    needs_module()
    prefix, texts = copy[0], made_up_texts(20, 1)
    write_parquet(tmp_path / "x.parquet", {"text": texts})
    words = [prefix / "bin/lm-tokenize", "--tokenizer=bytes", "--output=out", "x.parquet"]
    call(*away_from_the_checkout(), *words, cwd=tmp_path)
    assert read_documents(tmp_path / "out/x.bin") == byte_ids(texts)
    assert "/pyarrow/" not in call("ldd", prefix / ARROW_MODULE).stdout


def test_the_job_scripts_find_the_programs(copy, tmp_path):
    """The dry run asks lm-train about the site's recipe, and a program of that name on PATH fails."""
    scripts = copy[0] / "share/lmsuite/slurm"
    (tmp_path / "lm-train").symlink_to("/bin/false")
    (tmp_path / "a link.sh").symlink_to(scripts / "pipeline.sh")
    (tmp_path / "a folder").symlink_to(scripts)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LMSUITE_SITE": ""}
    for script in (scripts / "pipeline.sh", "./a link.sh", "a folder/pipeline.sh"):
        log = call(*away_from_the_checkout(), script, "--dry_run", env=environment, cwd=tmp_path).stderr
        assert str(scripts / "pretrain.sh") in log.splitlines()[-1]


def test_installing_again_keeps_an_edited_site_file(tmp_path):
    site = tmp_path / "share/lmsuite/slurm/site.sh"
    install(tmp_path)
    for number in (1, 2):
        site.write_text(f"NODES={number}\n")
        assert f"{site}.{number}" in install(tmp_path).stderr
    assert install(tmp_path).stderr == "" and site.read_bytes() == (ROOT / "slurm/site.sh").read_bytes()
    assert [path.read_text() for path in sorted(site.parent.glob("site.sh.*"))] == ["NODES=1\n", "NODES=2\n"]


def owners_of(*paths):
    """Before Debian 13, dpkg knows some of /usr/lib's files as /lib's."""
    names = {os.path.realpath(path).removeprefix("/usr") for path in paths}
    search = ["dpkg-query", "--search", *names, *(f"/usr{name}" for name in names)]
    lines = subprocess.run(search, capture_output=True, text=True).stdout.splitlines()
    assert {line.partition(": ")[2].removeprefix("/usr") for line in lines} == names
    return {line.split(":")[0] for line in lines}


def test_the_deb_depends_on_the_packages_of_the_programs_libraries(deb, tmp_path):
    def field(name):
        return {item.split()[0] for item in call("dpkg-deb", "--field", deb, name).stdout.split(",")}

    call("dpkg-deb", "--extract", deb, tmp_path)
    libraries = set()
    for program in (tmp_path / "usr/bin").iterdir():
        found = dict(re.findall(r"(\S+) => (\S+)", call("ldd", program).stdout))
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", call("readelf", "--dynamic", program).stdout)
        libraries |= {found[name] for name in needed if not name.startswith("ld-")}
    owners = owners_of(*libraries)
    assert len(owners) >= 8 and field("Depends") - {"libopenblas0"} == owners
    recommended = {name for name in field("Recommends") if not name.startswith(("libarrow", "libparquet"))}
    assert recommended == owners_of(shutil.which(os.environ.get("LMSUITE_MPIEXEC", "mpiexec")))
