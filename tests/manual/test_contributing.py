"""The scripts that the page names have the options that it gives them. Here they only show their help."""

import re

from support.manual import commands_of


def test_the_scripts_have_the_options(checkout):
    usage = checkout.follow("docs/contributing.md").stdout
    assert "usage: scripts/test.sh" in usage and "usage: scripts/lint.sh" in usage
    options = re.findall(r"\.sh (-\S+)", commands_of("docs/contributing.md"))
    assert options and [option for option in options if option not in usage] == []
