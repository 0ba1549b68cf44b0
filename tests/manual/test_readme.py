"""The README's commands run as they are written."""

from support.tensor_files import read_header


def test_the_first_run_ends_in_an_export(checkout):
    output = checkout.follow("README.md").stdout
    assert "usage: scripts/demo.sh" in output and "usage: scripts/test.sh" in output and "\nA checkpoint" in output
    export = checkout.folder / "runs/first/export"
    assert (export / "tokenizer.json").exists()
    assert read_header(export / "model.safetensors")[0]["model.embed_tokens.weight"]["shape"][0] == 257
