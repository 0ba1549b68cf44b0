"""lm-eval compare, on real runs and on records that are made up to have known figures."""

import json
import os
import shutil
import statistics
import sys
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support.comparing import Page, compare
from support.manual import Checkout, commands_of
from support.programs import FULL, ROOT, full_only, refused, run
from support.results import checkpoint_weights, update_metrics

OPTIONS = {"optimizer": "adamw", "peft_model": "full-rank", "lr": 0.01, "seed": 1, "layout": "pad", "max_length": 16}


def made_up(folder, perplexities=(30, 20), updates=10, settings=None, **options):
    """An update has 100 tokens and takes 2 s. The evaluations come after updates 5 and 10."""
    folder.mkdir()
    options = OPTIONS | {"total_batch_size": 8, "num_training_steps": 10, "init_from": None} | options
    known = {"ranks": 3, "data_hash": "d1", "val_data_hash": "v1", "tokenizer_hash": "t1", "trainable_parameters": 77}
    known |= {"last_update": options["num_training_steps"], "hardware": [{"from_update": 1, "ranks": 3}]}
    (folder / "settings.json").write_text(json.dumps(known | {"options": options} | (settings or {})))
    scores = dict(zip((5, 10), perplexities, strict=False))
    with open(folder / "metrics.jsonl", "w") as file:
        for k in range(1, updates + 1):
            line = {"update_step": k, "loss": 9 - k / updates, "lr": 0.01, "gradnorm": 9 if k == 7 else 1}
            print(json.dumps(line | {"tokens_seen": 100 * k, "throughput_tokens": 50, "max_memory": k}), file=file)
            if k in scores:
                print(json.dumps({"update_step": k, "eval_perplexity": scores[k], "eval_tokens": 50}), file=file)
    return folder


def figures(row, *keys):
    return [float(row[key]) for key in keys]


def test_seeds_share_a_row_and_other_settings_do_not(tmp_path):
    seeds = [made_up(tmp_path / f"a-{seed}", (30, last), seed=seed) for seed, last in enumerate((20, 21, 25))]
    others = [made_up(tmp_path / "again", (30, 23), seed=0), made_up(tmp_path / "b", (30, 12), seed=9, lr=0.1)]
    (best, gathered, again), warnings = compare(*seeds, *others, f"{seeds[0]}/", ranks=2)
    assert not warnings and [row["run"] for row in (best, gathered, again)] == ["b", "a-*", "again"]
    expected = {"seeds": 3, "perplexity": 22, "perplexity_std": statistics.stdev([20, 21, 25]), "tokens": 1000}
    expected |= {"slots": 1280, "trainable_parameters": 77, "peak_memory_bytes": 10, "tokens_per_second": 50}
    expected |= {"device_hours": 3 * 20 / 3600}
    assert figures(gathered, *expected) == pytest.approx(list(expected.values())) and best["perplexity_std"] == ""


@pytest.mark.parametrize(
    ("names", "shown"),
    [
        (["1_sgd", "2_sgd"], "*_sgd"),
        (["s1", "s11"], "s1*"),
        (["run-é-x", "run-ĩ-x"], "run-*-x"),
        ("ab", "a and 1 more"),
    ],
)
def test_a_row_s_name_keeps_what_its_seeds_share(tmp_path, names, shown):
    (row,), _ = compare(*(made_up(tmp_path / name, seed=seed) for seed, name in enumerate(names)))
    assert row["run"] == shown


def test_a_continued_run_is_said_to_leave_time_out(small, tmp_path):
    small.train(tmp_path / "warm", num_training_steps=2)
    small.train(tmp_path / "on", continue_from=tmp_path / "warm", num_training_steps=4)
    _, (warning,) = compare(tmp_path / "on")
    assert "on: continues another run" in warning and warning.endswith("steps 1 to 2")


def test_a_diverged_run_leaves_the_others_their_axes(tmp_path):
    ends = (20, 200, sys.float_info.max)
    runs = [made_up(tmp_path / str(at), (300, end), lr=at + 1) for at, end in enumerate(ends)]
    compare(*runs, "--svg", tmp_path / "picture.svg")
    picture = Page((tmp_path / "picture.svg").read_text())
    diverged, second, best = (line[-1][1] for line in picture.lines())
    assert diverged < 0 < second < best - 40 and "1000" in picture.texts
    diverged, second, best = [float(attributes["cy"]) for _, attributes in picture.tags if attributes.get("r") == "4.5"]
    assert 0 < diverged < second < best - 40


def test_labels_samples_and_saving_do_not_part_real_seeds(small, tmp_path):
    incidental = {"name": "x", "tags": "y", "save_every": 1, "prompt": "a", "max_new_tokens": 2, "top_k": 3}
    small.train(tmp_path / "s1", seed=1, num_training_steps=3)
    small.train(tmp_path / "s2", seed=2, num_training_steps=3, **incidental)
    (row,), _ = compare(tmp_path / "s1", tmp_path / "s2", "--html", tmp_path / "page.html")
    assert row["seeds"] == "2" and "after step 3" in Page((tmp_path / "page.html").read_text()).texts


def test_the_method_names_its_rank_and_what_sets_its_rows_apart(tmp_path):
    galore = {"optimizer": "galore_adamw", "rank": 8, "opt_rank": 0}
    rows, _ = compare(*(made_up(tmp_path / str(gap), update_proj_gap=gap, **galore) for gap in (5, 50)))
    assert [row["method"] for row in rows] == [f"galore_adamw, rank 8, update_proj_gap {gap}" for gap in (5, 50)]


def test_rows_that_differ_in_many_options_still_get_labels_of_their_own(tmp_path):
    sweep = {"a": (1, 1, 1, 1, 1), "b": (1, 1, 1, 1, 2), "c": (2, 2, 2, 2, 2)}
    rows, _ = compare(*(made_up(tmp_path / name, **dict(zip("vwxyz", sweep[name], strict=True))) for name in sweep))
    assert [row["method"] for row in rows] == [
        "adamw, v 1, w 1, x 1, z 1, ...",
        "adamw, v 1, w 1, x 1, z 2, ...",
        "adamw, v 2, w 2, x 2, ...",
    ]


def test_a_real_run_that_was_resumed_on_more_ranks(small, tmp_path):
    options = {"peft_model": "lora", "rank": 4, "val_data_path": small.validation, "eval_max_tokens": 60}
    small.train(tmp_path, stop_after=5, status=75, **options)
    small.train(tmp_path, ranks=2, **options)
    lines = update_metrics(tmp_path)
    seen = [0] + [line["tokens_seen"] for line in lines]
    seconds = [(seen[k + 1] - seen[k]) / line["throughput_tokens"] for k, line in enumerate(lines)]
    trained = sum(a.size for name, a in checkpoint_weights(tmp_path, 12).items() if "_proj.weight" not in name)
    score = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["eval_perplexity"]
    (row,), warnings = compare(tmp_path)
    assert row["method"] == "lora + adamw, rank 4" and not warnings
    assert figures(row, "trainable_parameters", "perplexity", "tokens_per_second", "device_hours") == pytest.approx(
        [trained, score, seen[-1] / sum(seconds), (sum(seconds[:5]) + 2 * sum(seconds[5:])) / 3600]
    )


def test_a_run_of_the_first_format():
    (row,), _ = compare(ROOT / "tests/samples/run-v1")
    values = sum(array.size for array in checkpoint_weights(ROOT / "tests/samples/run-v1", 2).values())
    assert figures(row, "tokens", "slots", "trainable_parameters") == [53, 80, values] and row["perplexity"] == ""


def test_live_runs(tmp_path):
    done, behind = made_up(tmp_path / "s1"), made_up(tmp_path / "s2", (34,), updates=8, seed=2)
    os.truncate(behind / "metrics.jsonl", (behind / "metrics.jsonl").stat().st_size - 9)
    new = made_up(tmp_path / "new", updates=0, lr=1)
    (tmp_path / "starting").mkdir()
    (row, empty), warnings = compare(done, behind, new, tmp_path / "starting", "--html", tmp_path / "page.html")
    assert figures(row, "perplexity", "eval_update", "progress") == [32, 5, 0.7] and empty["perplexity"] == ""
    assert len(warnings) == 2 and "starting" in warnings[0] and "step 5 of 10" in warnings[1]
    compare(new, "--svg", tmp_path / "empty.svg")
    assert "nothing recorded" in ElementTree.parse(tmp_path / "empty.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"settings": {"data_hash": "d2"}}, "training data: a has d1, but b has d2"),
        ({"settings": {"val_data_hash": "v2"}}, "validation data"),
        ({"settings": {"tokenizer_hash": "t2"}}, "tokenizer"),
        ({"init_from": "warm"}, "first weights: a has random ones, but b has those of --init_from"),
        ({"layout": "pack"}, "layout or length"),
        ({"total_batch_size": 10}, "token budget: a has 1280 padded tokens, but b has 1600, or 25.0% more"),
    ],
)
def test_an_unfair_comparison_is_named_in_the_log_and_on_the_page(tmp_path, change, saying):
    runs = made_up(tmp_path / "a"), made_up(tmp_path / "b", seed=2, **change)
    rows, (warning,) = compare(*runs, "--html", tmp_path / "page.html")
    assert len(rows) == 2 and saying in warning and saying in (tmp_path / "page.html").read_text()


def test_records_that_an_editor_saved_or_a_crash_damaged(tmp_path):
    path = made_up(tmp_path / "a") / "metrics.jsonl"
    clean, text = compare(path.parent), path.read_text()
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").rstrip().encode())
    assert compare(path.parent) == clean
    path.write_bytes(text.replace("\n", "\r").encode())
    assert compare(path.parent) == clean
    path.write_text(text.replace("\n", "\n\0\0\0\n", 1))
    rows, (warning,) = compare(path.parent)
    assert rows == clean[0] and f"{path}: line 2" in warning
    path.write_text(text, encoding="utf-16")
    refused("lm-eval", "compare", path.parent, saying=[path, "UTF-8"])


def test_a_long_run_has_short_curves_that_keep_its_trend_and_its_spike(tmp_path):
    updates = 1_000_000 if FULL else 20_000
    (row,), _ = compare(made_up(tmp_path / "a", updates=updates), "--html", tmp_path / "page.html")
    assert figures(row, "tokens", "device_hours") == pytest.approx([100 * updates, 6 * updates / 3600])
    page = Page((tmp_path / "page.html").read_text())
    loss, _, _, norm = page.lines()[:4]
    assert len(page.lines()) == 16 and 128 <= len(loss) <= 256
    assert loss == sorted(loss) and all(abs(a[1] - b[1] + 1.5) < 1.4 for a, b in zip(loss[:-2], loss[1:], strict=False))
    assert norm[0][1] < norm[1][1] - 200 and len({y for _, y in norm[1:]}) == 1


def test_names_and_samples_stay_text(tmp_path):
    names = ['=1+"2",3', "<img src=x onerror='y'>&amp;", "a|*b*_[c](d)`e`\\", "日本語", "\x1b[2J\n\u202e\udcff"]
    shown, sample = [*names[:4], "?[2J???"], "</pre><script>alert(1)</script>"
    runs = [made_up(tmp_path / name, (30, 10 + at), lr=at + 1) for at, name in enumerate(names)]
    lines = [{"update_step": step, "prompt": "<i>", "text": text} for step, text in ((5, "stale"), (10, sample))]
    (runs[0] / "samples.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    rows, _ = compare(*runs, "--html", tmp_path / "new/page.html", "--svg", tmp_path / "picture.svg")
    assert [row["run"] for row in rows] == ["'" + shown[0], *shown[1:]]

    page = Page((tmp_path / "new/page.html").read_text())
    assert {*shown, "<i>", sample} <= set(page.texts) and "stale" not in page.texts
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "link")] == ["script"]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert set(shown) <= set(ElementTree.parse(tmp_path / "picture.svg").getroot().itertext())

    markdown = run("lm-eval", "compare", "--format", "markdown", *runs).stdout
    assert set(shown) <= set(Page(MarkdownIt().enable("table").render(markdown)).texts)
    table = run("lm-eval", "compare", *runs).stdout.splitlines()
    assert len({len(line) + 3 * ("日" in line) for line in table}) == 1
    assert all(line.startswith(name) for line, name in zip(table[1:], shown, strict=True))


def test_refusals(tmp_path):
    folder = made_up(tmp_path / "a")
    refused("lm-eval", "compare", saying=["no run"])
    refused("lm-eval", "compare", folder, tmp_path / "typo", saying=["typo", "no such folder"])
    refused("lm-eval", "compare", tmp_path, saying=[tmp_path, "settings.json"])
    refused("lm-eval", "compare", folder, "--html", folder / "metrics.jsonl", saying=["not overwritten"])
    refused("lm-eval", "compare", made_up(tmp_path / "b", settings={"format_version": 2}), saying=["newer"])
    os.truncate(folder / "metrics.jsonl", 17 << 20)
    refused("lm-eval", "compare", folder, saying=["line 13", "16 MiB"])
    shutil.copy(ROOT / "configs/llama_9m.json", folder / "settings.json")
    refused("lm-eval", "compare", folder, saying=["lm-train did not write it"])


@full_only
def test_the_script_of_the_readme_s_picture(shared, tmp_path):
    folder = tmp_path / "it's here"
    (folder / "data").mkdir(parents=True)
    (folder / "data/c4").symlink_to(shared / "data/c4")
    commands = commands_of("docs/compare.md", "tests/pipeline/test_compare.py")
    result = Checkout(folder).shell(commands, env={"LMSUITE_COMPARE_UPDATES": "3"})
    assert result.stdout.count("±") == 6, result.stderr
    picture = ElementTree.parse(folder / "results/six-methods/comparison.svg")
    assert "fira_adamw, rank 24" in picture.getroot().itertext()
