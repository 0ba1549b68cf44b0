"""Both forms of scripts/demo.sh, shortened, on the build under test."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support.programs import BUILD, ROOT

EXPORTED_FILES = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}


@pytest.fixture
def fortunes():
    if not Path("/usr/share/games/fortunes/science").exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs the package fortunes")


def demo(output, *arguments, updates=1, status=0):
    settings = {"LMSUITE_BUILD": BUILD, "LMSUITE_DEMO_OUTPUT": output, "LMSUITE_DEMO_UPDATES": updates}
    settings["HWLOC_PLUGINS_PATH"] = "/nonexistent"  # those plug-ins leak
    environment = {**os.environ, **{name: str(value) for name, value in settings.items()}}
    script = ROOT / "scripts/demo.sh"
    result = subprocess.run([script, *arguments], capture_output=True, text=True, env=environment, timeout=900)
    assert result.returncode == status, result.stderr
    return result


def check_ending(result, output):
    """Perplexity has at least halved, and the export is where the last line says."""
    perplexities, export = result.stdout.splitlines()[-2:]
    numbers = re.fullmatch(r"Validation perplexity: ([\d.]+) before training, ([\d.]+) after", perplexities)
    assert numbers, perplexities
    before, after = map(float, numbers.groups())
    assert 1 < after < before / 2
    assert export == f"Exported model: {output / 'export'}"
    assert {path.name for path in (output / "export").iterdir()} >= EXPORTED_FILES


@pytest.mark.usefixtures("fortunes")
def test_fortunes_twice_in_one_folder(tmp_path):
    output = tmp_path / "demo output"
    check_ending(demo(output, updates=14), output)
    (output / "notes.txt").write_text("mine")

    check_ending(demo(output, updates=12), output)
    assert [path.name for path in output.glob("run/model_*")] == ["model_12"]
    assert (output / "export/tokenizer.json").read_bytes() == (output / "tokenizer/tokenizer.json").read_bytes()
    assert (output / "notes.txt").read_text() == "mine"


def test_c4(shared, tmp_path):
    output, c4, tokenizer = tmp_path / "demo output", tmp_path / "c4 files", tmp_path / "t5 tokenizer"
    c4.symlink_to(shared / "data/c4")
    tokenizer.symlink_to(shared / "tokenizers/t5")
    check_ending(demo(output, c4, tokenizer, updates=6), output)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    precious = tmp_path / "data/precious"
    precious.parent.mkdir()
    precious.write_text("mine")
    assert "not the demo's" in demo(tmp_path, status=1).stderr
    assert sorted(tmp_path.rglob("*")) == [precious.parent, precious]


def test_a_folder_without_c4_is_named(tmp_path):
    assert f"{tmp_path} has no *train*.json.gz" in demo(tmp_path / "output", tmp_path, "bytes", status=1).stderr
    assert not (tmp_path / "output").exists()
