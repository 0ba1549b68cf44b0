"""The page's commands run, and it names every method."""

from support.methods import registered
from support.programs import ROOT


def test_two_methods_are_planned(checkout):
    output = checkout.follow("docs/methods.md", append={}).stdout
    assert output.count("plan for") == 2 and "--optimizer apollo_adamw" in output


def test_every_method_is_on_the_page():
    page = (ROOT / "docs/methods.md").read_text()
    assert [name for name in registered("optimizer") + registered("peft_model") if f"{name}`" not in page] == []
