"""The page's examples read a run's records, and its tables name every key that these runs write."""

import json
import re

from support.programs import ROOT

PAGE = "docs/metrics.md"


def test_the_page(checkout):
    checkout.make_first_run()
    checkout.follow(PAGE, {})
    found = checkout.run_python(PAGE)
    logged = found["tensors"]
    assert sorted(set(logged.update_step)) == [10, 20, 30, 40] and (logged.ratio > 0).all()
    assert set(found["gradients"]) == set(logged.tensor)

    named = set(re.findall(r"`(\w+)`", (ROOT / PAGE).read_text()))
    named |= {f"{prefix}_{end}" for prefix in named for end in ("singular_values", "stable_rank")}
    for name in ("metrics.jsonl", "tensors.jsonl"):
        lines = (checkout.folder / "runs/inspected" / name).read_text().splitlines()
        assert {key for line in lines for key in json.loads(line)} <= named
