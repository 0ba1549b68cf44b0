"""docs/checkpoints.md stops, resumes, branches and extends a run."""

from support.results import update_metrics
from support.small_run import metrics


def test_a_run_is_resumed_continued_and_extended(checkout):
    checkout.make_first_run()
    assert "exit status 75" in checkout.follow("docs/checkpoints.md", {}).stdout
    runs = checkout.folder / "runs"
    resumed = update_metrics(runs / "a")
    continued = [line for line in metrics(runs / "b") if "loss" in line]
    assert [line["update_step"] for line in resumed] == list(range(1, 9))
    assert {path.name for path in runs.glob("a/model_*")} == {"model_6.best", "model_8"}

    # The continued run starts from the same weights and data, so its learning rate first shows in the next loss.
    assert [(line["update_step"], line["lr"]) for line in continued] == [(5, 1e-3), (6, 1e-3)]
    assert continued[0]["loss"] == resumed[4]["loss"] and continued[1]["loss"] != resumed[5]["loss"]
