"""The figures and the curves of lm-eval compare, read back into values."""

import csv
import json
import math
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from support.comparing import compare
from support.figures import Figure, expect_legible
from support.programs import ROOT, refused, run

FIGURES = ("loss", "perplexity", "lr", "gradnorm", "perplexity_by_memory", "perplexity_by_lr")
approx = pytest.approx


def record(folder, final=20, steps=20, eval_every=5, fails_at=math.inf, speed=50, **options):
    """A step has 100 tokens. The perplexity falls to `final`, and the loss is its logarithm."""
    folder.mkdir()
    given = {"optimizer": "adamw", "peft_model": "full-rank", "lr": 0.01, "seed": 1, "layout": "pad", "max_length": 16}
    given |= {"total_batch_size": 8, "num_training_steps": steps, "max_bad_updates": 2} | options
    (folder / "settings.json").write_text(json.dumps({"options": given, "last_update": steps}))
    lines = []
    for k in range(1, min(steps, fails_at + 1) + 1):
        perplexity = min(final * (2 - k / steps), sys.float_info.max)
        line = {"update_step": k, "loss": math.log(perplexity), "lr": given["lr"], "gradnorm": 1 / k}
        line |= {"tokens_seen": 100 * k, "throughput_tokens": speed, "max_memory": 2**30 + 2**20 * len(folder.name)}
        lines.append(
            line | ({"loss": None, "gradnorm": None, "skipped_updates": k - fails_at + 1} if k >= fails_at else {})
        )
        if k % eval_every == 0 and k < fails_at:
            lines.append({"update_step": k, "eval_perplexity": perplexity, "eval_tokens": 50})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def draw(tmp_path, *arguments):
    compare(*arguments, "--figures", tmp_path / "figures")
    assert {path.name for path in (tmp_path / "figures").iterdir()} == {f"{name}.svg" for name in FIGURES}
    return {name: Figure(tmp_path / f"figures/{name}.svg") for name in FIGURES}


def curves(tmp_path, *runs):
    compare(*runs, "--curves", tmp_path / "curves.csv")
    with open(tmp_path / "curves.csv") as file:
        return list(csv.DictReader(file))


def series(rows, metric, *columns):
    return [tuple(float(row[column]) for column in columns) for row in rows if row["metric"] == metric]


@pytest.mark.parametrize(("axis", "per_step"), [("steps", 1), ("tokens", 100), ("time", (2 + 4 + 1) / 3)])
def test_the_line_is_the_seeds_mean_and_the_band_their_standard_deviation(tmp_path, axis, per_step):
    seeds = [(20, 50, 5), (22, 25, 5), (27, 100, 1)]
    runs = [
        record(tmp_path / str(final), final, speed=speed, eval_every=every, seed=final) for final, speed, every in seeds
    ]
    figures = draw(tmp_path, *runs, "--x_axis", axis)
    for name, steps, value in (("perplexity", np.arange(5, 21, 5), np.array), ("loss", np.arange(1, 21), np.log)):
        values = value([final * (2 - steps / 20) for final, _, _ in seeds])
        mean, spread = values.mean(0), values.std(0, ddof=1)
        ((x, y),), ((_, band),) = (figures[name].shapes("adamw", tag) for tag in ("polyline", "polygon"))
        assert x == approx(steps * per_step, abs=0.03 * per_step) and y == approx(mean, rel=2e-3)
        assert band == approx([*(mean + spread), *(mean - spread)[::-1]], rel=2e-3)


def test_long_seeds_are_pooled_over_the_same_steps_while_one_is_behind(tmp_path):
    runs = [record(tmp_path / str(seed), steps=3000, seed=seed) for seed in (1, 2)]
    lines = (runs[1] / "metrics.jsonl").read_text().splitlines(keepends=True)
    (runs[1] / "metrics.jsonl").write_text("".join(lines[: 640 * 6 // 5]))
    figure = draw(tmp_path, *runs, "--x_axis=steps")["loss"]
    ((x, y),) = figure.shapes("adamw", "polyline")
    assert 600 < x[-1] <= 640 and y == approx(np.log(20 * (2 - x / 3000)), rel=1e-3)
    assert not figure.shapes("adamw", "polygon")


def test_labels_limits_and_size_are_as_chosen(tmp_path):
    runs = [record(tmp_path / name, final, optimizer=name) for name, final in (("adamw", 20), ("lion", 25))]
    runs.append(record(tmp_path / "r=8", 30, optimizer="galore_adamw", rank=8))
    labels = ["--label", "r=8=GaLore (r=8)", "--label", "a*w=AdamW", "--label", "galore_adamw=<GaLore> & r=8"]
    limits = ["--xlim", "0.5K:1500", "--ylim", "perplexity=22:41", "--ylim", ":35", "--xlim", "lr=:1K"]
    figures = draw(tmp_path, *runs, *labels, *limits, "--xlabel=Seen", "--ylabel=loss=Nats", "--figure_width=5")
    assert figures["perplexity"].limits() == approx([500, 1500, 22, 41], rel=2e-3)
    assert figures["perplexity_by_lr"].limits()[3] == approx(35, rel=2e-3)
    assert figures["lr"].limits()[:2] == approx([0, 1000], abs=2)
    assert {"Seen", "Nats"} <= set(figures["loss"].texts) and "Seen" not in figures["perplexity_by_lr"].texts
    keys = figures["loss"].keys()
    assert list(keys) == ["AdamW", "<GaLore> & r=8", "lion"] and len({dashes for _, dashes in keys.values()}) == 3
    assert all(figure.keys() == keys and figure.root.get("width") == "360pt" for figure in figures.values())


@pytest.mark.parametrize("layout", [[], ["--by_size"]])
def test_a_label_names_its_method_in_the_table_too(layout, tmp_path):
    runs = [record(tmp_path / name, final, optimizer=name) for name, final in (("adamw", 20), ("lion", 25))]
    runs += [record(tmp_path / f"r{rank}", 30 + rank, optimizer="galore_adamw", rank=rank) for rank in (8, 16)]
    runs.append(record(tmp_path / "fira", 50, optimizer="fira_adamw", rank=8))
    words = [*runs, *layout, "--label=adamw=Adam_W & co", "--label=galore_adamw=G", "--label=fira_adamw=Fira"]
    rows = csv.DictReader(run("lm-eval", "compare", *words, "--format=csv").stdout.splitlines())
    assert {row["method"] for row in rows} == {"Adam_W & co", "lion", "G, rank 8", "G, rank 16", "Fira"}
    assert r"Adam\_W \& co" in run("lm-eval", "compare", *words, "--format=latex").stdout


def test_rows_under_one_label_are_told_apart_by_what_differs(tmp_path):
    settings = {"a": (8, 0.01), "b": (16, 0.02), "c": (16, 0.03), "d": (16, 0.03)}
    runs = [
        record(tmp_path / name, optimizer="galore_adamw", rank=rank, lr=lr) for name, (rank, lr) in settings.items()
    ]
    names = list(draw(tmp_path, *runs, "--label=galore_adamw=G")["loss"].keys())
    assert names == ["G, rank 8", "G, rank 16, LR 0.02", "G, rank 16, LR 0.03, c", "G, rank 16, LR 0.03, d"]


@pytest.mark.parametrize("best", [[], ["--best"]])
def test_perplexity_against_learning_rate_has_every_setting(tmp_path, best):
    finals = {("adamw", 1e-4): 30, ("adamw", 1e-3): 20, ("adamw", 1e-2): 1e5, ("lion", 1e-4): 25, ("lion", 1e-3): 28}
    runs = [record(tmp_path / f"{name}{lr}", final, optimizer=name, lr=lr) for (name, lr), final in finals.items()]
    runs += [record(tmp_path / name, fails_at=12, optimizer=name, lr=0.1) for name in ("adamw", "lion")]
    figures = draw(tmp_path, *runs, *best)
    figure = figures["perplexity_by_lr"]
    assert figure.x.is_log and list(figure.keys()) == ["adamw", "lion"] and figure.limits()[3] < 35
    expected = {"adamw": [1e-4, 30, 1e-3, 20, 1e-2, "off scale", 0.1, "diverged"]}
    expected["lion"] = [1e-4, 25, 1e-3, 28, 0.1, "diverged"]
    for name, lowest in (("adamw", 1e-3), ("lion", 1e-4)):
        assert [value for marker in figure.markers(name) for value in marker] == approx(expected[name], rel=0.01)
        assert [figure.x(float(ring.get("cx"))) for ring in figure.drawn(name, "circle")] == approx([lowest], rel=0.01)
    assert len(figures["loss"].keys()) == (2 if best else 7) and figures["perplexity"].limits()[3] < 60
    assert best or len(figures["loss"].drawn("lion, LR 0.1 (diverged)", "*[@class='diverged']")) == 1


def test_a_seed_that_diverged_is_told_of_and_not_averaged(tmp_path):
    runs = [
        record(tmp_path / "1"),
        record(tmp_path / "2", 90, fails_at=12, seed=2),
        record(tmp_path / "3", 25, lr=0.001),
    ]
    figures = draw(tmp_path, *runs, "--best")
    assert [value for _, value in figures["perplexity_by_lr"].markers("adamw")] == approx(
        [25, 20, "diverged"], rel=0.01
    )
    ((_, y),) = draw(tmp_path, *runs[:2])["perplexity"].shapes("adamw (1 of 2 diverged)", "polyline")
    assert y == approx([35, 30, 25, 20], rel=2e-3)


@pytest.mark.parametrize("width", [2, 3.25, 6.75])
def test_long_texts_are_whole_and_touch_nothing_and_warnings_stay_out(tmp_path, width):
    names = ["W" * 90, "日本語の長い名前" * 6, "Größe " * 15 + "x", "<b>&\"'", *(f"method_{i}" for i in range(9))]
    runs = [
        record(tmp_path / str(at), 20 + at / 1e3, optimizer=name, lr=1e-5 * 3**at, total_batch_size=at + 1)
        for at, name in enumerate(names)
    ]
    runs.append(record(tmp_path / "nan", fails_at=3))
    options = ["--xlabel", "a long name " * 9, "--ylabel", "Perplexity on the held-out text " * 3]
    figures = draw(tmp_path, *runs, *options, "--figure_width", width, "--svg", tmp_path / "picture.svg")
    for name, figure in figures.items():
        expect_legible(tmp_path / f"figures/{name}.svg", figure.frame)
    expect_legible(tmp_path / "picture.svg")
    for path in (tmp_path / "picture.svg", tmp_path / "figures/loss.svg"):
        shown = "".join(text.text for text in ElementTree.parse(path).iterfind(".//{*}text"))
        assert all(name in shown for name in names) and "differ" not in shown


def test_the_curves_have_every_step_of_every_seed(tmp_path):
    runs = [record(tmp_path / "=1+2", steps=600), record(tmp_path / "b", steps=600, fails_at=7, seed=2)]
    rows = curves(tmp_path, *runs)
    whole, failed = ([row for row in rows if (row["run"], row["seed"]) == run] for run in (("'=1+2", "1"), ("b", "2")))
    expected = [(k, 100 * k, 2 * k, math.log(20 * (2 - k / 600))) for k in range(1, 601)]
    assert np.array(series(whole, "loss", "step", "tokens", "seconds", "value")) == approx(
        np.array(expected), rel=1e-14
    )
    assert series(whole, "eval_perplexity", "step", "tokens", "seconds", "value")[-1] == (600, 60000, 1200, 20)
    assert len(whole) == 3 * 600 + 120 and len(rows) == len(whole) + len(failed)
    assert [row["step"] for row in failed if row["metric"] == "loss" and row["value"] == ""] == ["7", "8"]


def own_losses(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


def test_a_continued_run_s_curves_begin_with_its_parents(small, tmp_path):
    options = {"val_data_path": small.validation, "eval_max_tokens": 60, "eval_every": 2, "save_every": 2}
    first, second, third = (tmp_path / name for name in ("first", "second", "third"))
    small.train(first, num_training_steps=4, **options)
    small.train(second, continue_from=first / "model_2", num_training_steps=6, lr=0.02, **options)
    losses = own_losses(first)[:2] + own_losses(second)[:2]

    # Without its copy, the second run is as the first release would have left it.
    copied = curves(tmp_path, second)
    (second / "parent_metrics.jsonl").unlink()
    assert curves(tmp_path, second) == copied

    options |= {"continue_from": second / "model_4", "num_training_steps": 8, "lr": 0.03}
    small.train(third, stop_after=6, status=75, ranks=2, **options)
    shutil.rmtree(first)
    shutil.rmtree(second)
    small.train(third, **options)
    losses += own_losses(third)
    rows = curves(tmp_path, third)
    assert series(rows, "loss", "step", "inherited", "value") == [(k + 1, k < 4, approx(losses[k])) for k in range(8)]
    assert series(rows, "eval_perplexity", "step") == [(2,), (4,), (6,), (8,)]
    assert (np.diff(series(rows, "loss", "tokens", "seconds"), axis=0) > 0).all()
    ((_, y),) = draw(tmp_path, third, "--xlim=0:")["loss"].shapes("adamw", "polyline")
    assert y == approx(losses, rel=1e-3)


def test_only_the_checkpoint_s_own_run_is_its_parent(small, tmp_path):
    small.train(tmp_path / "a", num_training_steps=2)
    small.train(tmp_path / "other", num_training_steps=2, lr=0.5)
    shutil.copytree(tmp_path / "a/model_2", tmp_path / "other/copied")
    result = small.train(tmp_path / "b", continue_from=tmp_path / "other/copied", num_training_steps=3)
    assert "curves will begin" in result.stderr and series(curves(tmp_path, tmp_path / "b"), "loss", "step") == [(3,)]
    small.train(tmp_path / "c", init_from=tmp_path / "a", num_training_steps=3)
    assert series(curves(tmp_path, tmp_path / "c"), "loss", "inherited") == [(0,)] * 3


def test_a_run_of_the_first_release(tmp_path):
    folder = ROOT / "tests/samples/run-v1"
    assert [value for (value,) in series(curves(tmp_path, folder), "loss", "value")] == approx(own_losses(folder))


@pytest.mark.parametrize(
    ("option", "saying"),
    [
        ("--label=adam=Adam", "adamw=Ours"),
        ("--label=adamw", "NAME=TEXT"),
        ("--ylim=20", "LOW:HIGH"),
        ("--ylim=1,5:2", "LOW:HIGH"),
        ("--ylim=nan:", "LOW:HIGH"),
        ("--ylim=5:3", "above"),
        ("--xlim=los=1:2", "names no figure"),
        ("--xlim=perplexity_by_lr=0:1", "logarithmic"),
        ("--xlabel=" + "x" * 201, "200 bytes"),
    ],
)
def test_refusals_write_nothing(tmp_path, option, saying):
    refused("lm-eval", "compare", record(tmp_path / "a"), "--figures", tmp_path / "new", option, saying=[saying])
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["lr.svg", "curves.csv"])
def test_only_earlier_figures_and_curves_are_replaced(tmp_path, name):
    arguments = [record(tmp_path / "a"), "--figures", tmp_path, "--curves", tmp_path / "curves.csv"]
    compare(*arguments)
    compare(*arguments)
    (tmp_path / name).write_text("mine")
    refused("lm-eval", "compare", *arguments, saying=[name, "not overwritten"])
    assert (tmp_path / name).read_text() == "mine"


def test_muon_s_schedule_is_that_of_its_main_learning_rate(small, tmp_path):
    options = {"optimizer": "muon", "scheduler": "constant", "warmup_steps": 0, "val_data_path": small.validation}
    small.train(tmp_path / "trunk", num_training_steps=2, lr=0.001, muon_lr=0.02, **options)
    options |= {"continue_from": tmp_path / "trunk", "num_training_steps": 4}
    small.train(tmp_path / "branch", lr=0.002, muon_lr=0.01, **options)
    expected = [0.02, 0.02, 0.01, 0.01]
    assert [value for (value,) in series(curves(tmp_path, tmp_path / "branch"), "muon_lr", "value")] == approx(expected)
    ((_, y),) = draw(tmp_path, tmp_path / "branch")["lr"].shapes("muon", "polyline")
    assert y == approx(expected, rel=0.01)
