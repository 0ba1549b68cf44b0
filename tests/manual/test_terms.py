"""The table of terms names only options that lm-train has."""

import re

from support.programs import ROOT, run


def test_our_options_are_in_the_help():
    rows = [line.split("|") for line in (ROOT / "docs/terms.md").read_text().splitlines() if line.startswith("|")]
    named = {name for cells in rows for name in re.findall(r"--\w+", cells[-2]) if name.strip("-")}
    assert len(named) > 20
    assert named <= set(re.findall(r"^  (--\w+)", run("lm-train", "--help").stdout, re.MULTILINE))
