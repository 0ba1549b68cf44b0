"""The tables of lm-eval compare: --best, --by_size, LaTeX, and the figures that lm-train records for them."""

import itertools
import json
import math
import shutil
import subprocess

import pytest
from support.comparing import compare
from support.programs import FULL, ROOT, is_sanitized, refused, run
from support.results import update_metrics
from support.small_run import CONFIG

MIB = 1 << 20
SANITIZED = is_sanitized()  # then memory is not the program's
OPTIONS = {"optimizer": "adamw", "lr": 0.01, "seed": 1, "layout": "pad", "max_length": 16, "total_batch_size": 8}
OPTIONS |= {"scheduler": "cosine", "state_dtype": "float32"}
DIVERGED = "diverged"


@pytest.fixture(name="record")
def fixture_record(tmp_path):
    """Makes up a run of `steps` steps that has done `done`, whose last one has the given score."""

    def record(score, name=None, steps=10, done=None, settings=None, losses=(3,), **options):
        folder = tmp_path / (name or f"run{len(list(tmp_path.iterdir())):02}")
        folder.mkdir()
        done = done or (4 if score == DIVERGED else steps)
        known = {"data_hash": "d", "val_data_hash": "v", "last_update": steps, "options": OPTIONS | options}
        (folder / "settings.json").write_text(json.dumps(known | (settings or {})))
        lines = [{"update_step": k, "tokens_seen": 100 * k, "max_memory": MIB} for k in range(1, done + 1)]
        lines = [line | {"loss": losses[min(k, len(losses) - 1)]} for k, line in enumerate(lines)]
        evaluation = {"eval_perplexity": score, "eval_tokens": 50}
        if score == DIVERGED:  # Its early score is the best of all.
            lines.insert(1, evaluation | {"update_step": 1, "eval_perplexity": 2})
            lines[-1]["loss"] = None
        else:
            lines.append(evaluation | {"update_step": done})
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return folder

    return record


def best(*runs):
    rows, warnings = compare("--best", *runs)
    return [(row["method"], float(row["lr"])) for row in rows], "\n".join(warnings)


def test_the_best_is_chosen_on_the_seeds_that_all_settings_have(record):
    runs = [record(21, lr=0.001), record(20.5, lr=0.1), record(20), record(26, seed=2), record(23, seed=3)]
    (row,), warnings = compare("--best", *runs)
    assert (row["lr"], row["seeds"], row["perplexity"], warnings) == ("0.01", "3", "23", [])
    runs += [record(21, lr=0.001, seed=2), record(30, lr=0.1, seed=2)]
    assert best(*runs)[0] == [("adamw", 0.001)]


def test_settings_without_a_common_seed_are_said_to_have_none(record):
    kept, warnings = best(record(21, lr=0.001), record(20, seed=2), record(22, lr=0.1, seed=3))
    assert kept == [("adamw", 0.01)] and "share no seed" in warnings


@pytest.mark.parametrize(
    ("scores", "lr", "warning"),
    [
        ((22, 21, 20), 0.1, "the best --lr, 0.1, is on the edge of its grid, 0.001 to 0.1; try a higher one"),
        ((20, 21, 22), 0.001, "the best --lr, 0.001, is on the edge of its grid, 0.001 to 0.1; try a lower one"),
        ((22, 21, DIVERGED), 0.01, None),
        ((DIVERGED,) * 3, 0.001, "every setting with a result has diverged"),
        ((20,), 0.001, "only --lr 0.001 has a result"),
    ],
)
def test_a_best_on_the_edge_is_reported(record, scores, lr, warning):
    kept, warnings = best(*(record(score, lr=at) for score, at in zip(scores, (0.001, 0.01, 0.1), strict=False)))
    assert kept == [("adamw", lr)]
    assert warning in warnings and "\n" not in warnings if warning else not warnings


def test_each_varied_option_has_its_grid_through_the_winner(record):
    runs = [record(22 + abs(at - 1), lr=10**at, weight_decay=0.1) for at in range(4)]
    runs += [record(21, lr=1, weight_decay=0.2), record(20, lr=10, weight_decay=0.2)]
    kept, warnings = best(*runs)
    assert kept == [("adamw, weight_decay 0.2", 10)]
    assert "--lr, 10, is on the edge of its grid, 1 to 10" in warnings and "--weight_decay, 0.2, is on the" in warnings


def test_an_option_that_changes_nothing_has_no_edge(record):
    runs = [record(20 + abs(at - 1), lr=10**at, galore_scale=1 + i, rank=8 << i) for at in range(3) for i in range(2)]
    kept, warnings = best(*runs)
    assert [lr for _, lr in kept] == [10] and not warnings


def test_a_diverged_seed_counts_against_its_setting(record):
    runs = [record(20, lr=0.1), record(DIVERGED, lr=0.1, seed=2), record(25), record(25, seed=2)]
    assert best(*runs)[0] == [("adamw", 0.01)]
    (row, _), (warning,) = compare(*runs)
    assert (row["perplexity"], row["diverged_seeds"]) == ("20", "1") and "1 of its 2 seeds diverged" in warning


@pytest.mark.parametrize(
    ("losses", "end", "has_diverged"),
    [
        ((7.05, 12, 9), 9, True),
        ((7.05, 12, 7), 7, True),
        ((7.05, 6), 30, True),
        ((3, 9, 6), 6, True),
        ((7.05, 12, 6), 6, False),
        ((7.05, 7.1, 7.04), 7.06, False),
        ((3, 3.9, 3.2), 5, False),
    ],
    ids=["above the start", "at chance", "last step", "ruined", "recovered", "too slow", "other validation data"],
)
def test_a_run_that_blows_up_has_diverged(record, losses, end, has_diverged):
    (row,), _ = compare(record(math.exp(end), losses=losses, settings={"model": CONFIG | {"vocab_size": 1024}}))
    assert (row["diverged_seeds"], row["perplexity"] == "") == (str(int(has_diverged)), has_diverged)


def test_a_skipped_step_is_no_divergence_where_lm_train_would_record_one(record):
    (row,), _ = compare(record(DIVERGED, settings={"main_lr": "lr"}))
    assert row["diverged_seeds"] == "0"


@pytest.mark.parametrize("early_score", [10, 90])
def test_an_unfinished_setting_neither_wins_nor_loses_silently(record, early_score):
    kept, warnings = best(record(22, lr=0.001), record(21), record(early_score, "late", done=5, lr=0.1))
    assert kept == [("adamw", 0.01)] and "late: has no final score yet" in warnings and "edge" in warnings


def test_unfinished_settings_are_compared_at_one_step(record):
    kept, warnings = best(record(22, done=5), record(21, done=5, lr=0.1))
    assert kept == [("adamw", 0.1)] and "no setting has finished, so the best is that of step 5" in warnings


def test_what_costs_memory_or_tokens_makes_another_method(record):
    galore = {"optimizer": "galore_adamw", "rank": 8}
    methods = [galore, galore | {"rank": 16}, galore | {"state_dtype": "bfloat16"}, galore | {"steps": 20}]
    methods += [{"own": size, "settings": {"optimizer_state_bytes": size}} for size in (100, 200)]
    runs = [record(20 + i + lr, lr=lr, **method) for i, method in enumerate(methods) for lr in (0.1, 0.2)]
    runs += [record(40, steps=5, total_batch_size=16, **galore), record(40, scheduler="wsd", **galore)]
    rows, _ = compare("--best", *runs)
    assert [float(row["perplexity"]) for row in rows] == pytest.approx([20.1 + i for i in range(len(methods))])


@pytest.mark.parametrize("settings", [{}, {"main_lr": "muon_lr"}], ids=["first release", "today"])
def test_the_learning_rate_is_the_method_s_main_one(record, settings):
    runs = [record(20 + at, optimizer="muon", muon_lr=at + 1, settings=settings) for at in range(2)]
    (row,), (warning,) = compare("--best", *runs)
    assert (row["method"], row["lr"], row["lr_option"]) == ("muon", "1", "muon_lr") and "best --muon_lr, 1," in warning


def from_recipe(record, name, score, names_recipe=True):
    options = json.loads((ROOT / "configs/recipes" / f"{name}.json").read_text())["options"]
    model = json.loads((ROOT / "configs/recipes" / options["model_config"]).read_text())
    settings = {"model": model} | ({"recipe": {"name": name}} if names_recipe else {})
    return record(score, name, steps=options["num_training_steps"] // 1000, settings=settings, **options)


@pytest.mark.parametrize("names_recipe", [True, False])
def test_a_method_s_recipes_share_a_row_across_sizes(record, names_recipe):
    families = ["galore", "apollo", "apollo_mini", "adamw", "adamw_decay", "full_rank", "lora", "muon", "cola"]
    scores = {f"{name}_60m": 30 + i for i, name in enumerate(families)}
    scores |= {f"{name}_130m": 20 - i for i, name in enumerate(families)} | {"sltrain_130m": 25}
    runs = [from_recipe(record, name, score, names_recipe) for name, score in reversed(scores.items())]
    rows, (warning,) = compare("--by_size", *runs)
    assert [name for name in rows[0] if name.endswith(" perplexity")] == ["60M perplexity", "130M perplexity"]
    cells = [(row["60M perplexity"], row["130M perplexity"]) for row in rows]
    assert cells == [(str(30 + i), str(20 - i)) for i in range(len(families))] + [("", "25")]
    assert rows[0]["method"] == "galore_adamw, rank 128/256" and len({row["method"] for row in rows}) == len(rows)
    assert "token budget" in warning and "sltrain_130m" in warning and "60m" not in warning


def test_each_size_has_its_own_best_and_ranks_keep_their_order(record):
    runs = []
    for width, ranks, best_lr in ((80, (16, 32), 1), (40, (8, 16), 2)):
        shared = {"optimizer": "galore_adamw", "settings": {"model": CONFIG | {"hidden_size": width}}}
        runs += [record(width - r + abs(lr - best_lr), rank=r, lr=lr, **shared) for r in ranks for lr in (1, 2)]
    table = run("lm-eval", "compare", "--best", "--by_size", "--columns=perplexity,lr", "--format=markdown", *runs)
    assert table.stdout.splitlines() == [
        "| Method | 48.4K perplexity | 48.4K LR | 116K perplexity | 116K LR |",
        "|---|--:|--:|--:|--:|",
        r"| galore\_adamw, rank 16/32 | 24.00 | 2 | 48.00 | 1 |",
        r"| galore\_adamw, rank 8/16 | 32.00 | 2 | 64.00 | 1 |",
    ]
    refused("lm-eval", "compare", "--columns=lr,loss", *runs, saying="'loss' is no column")


def test_csv_keeps_the_first_release_s_columns_and_opens_its_runs():
    (row,), _ = compare("--best", ROOT / "tests/samples/run-v1-scores")
    assert ",".join(row).startswith(
        "run,method,lr,seeds,trainable_parameters,tokens,slots,progress,eval_update,perplexity,perplexity_std,"
        "peak_memory_bytes,tokens_per_second,device_hours,"
    )
    assert row["optimizer_state_bytes"] == "" and 1 < float(row["published_perplexity"]) < float(row["perplexity"])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex: scripts/setup.sh test")
def test_latex_compiles_whatever_the_names(record, tmp_path):
    ascii_signs = "".join(chr(code) for code in range(32, 127) if not chr(code).isalnum() and chr(code) != "/")
    names = ["[1]", "*", r"\input{x}^^5c", ascii_signs, "é-ï-Å-ß-ç-e\u0301--η", "中😀ǘ"]
    runs = [record(20 + i, name, optimizer=name, model_config=f"{name}.json") for i, name in enumerate(names)]
    runs.append(record(10, "early", done=5, optimizer="sgd", model_config="[1].json"))
    tables = [
        run("lm-eval", "compare", "--format=latex", *more, *runs).stdout for more in ([], ["--best"], ["--by_size"])
    ]
    assert all(table.isascii() for table in tables)
    assert r"\'{e}-\"{\i}-\r{A}-\ss{}-\c{c}-\'{e}-{}-$\eta$" in tables[0] and "U+4E2D" in tables[0]
    assert tables[1].count(r"\textbf") == 2 and r"\textbf{20.00}" in tables[1] and "10.00 (step 5)" in tables[2]
    assert "Missing character" not in typeset(tmp_path, tables)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex: scripts/setup.sh test")
def test_latex_fits_an_article_s_page(record, tmp_path):
    runs = []
    for width, seed, gap in itertools.product((40, 80, 160, 320), (1, 2), (50, 200)):
        settings = {"model": CONFIG | {"hidden_size": width}, "optimizer_state_bytes": 888 * MIB + gap}
        options = {"optimizer": "galore_adamw", "rank": width, "update_proj_gap": gap, "lr": 0.000316, "seed": seed}
        runs.append(record(gap + 10 * seed, settings=settings, eval_max_tokens=100, **options))
    forms = [runs[:2], runs, ["--best", *runs], ["--by_size", *runs[:8]], ["--by_size", *runs]]
    forms.append(["--by_size", "--table_width=9", *runs])
    *tables, wide = (run("lm-eval", "compare", "--format=latex", *form).stdout for form in forms)
    assert "Overfull" not in typeset(tmp_path, tables) and r"$\approx$" in tables[0]
    assert tables[-1].count(r"\toprule") == 2 and wide.count(r"\toprule") == 1
    assert tables[-1].count(r"\pm") == wide.count(r"\pm") == 8


def typeset(tmp_path, tables):
    """Gives pdflatex's log."""
    body = "\n".join(tables)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    words = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
    return (tmp_path / "paper.log").read_text()


def test_the_optimizer_s_state_is_the_whole_model_s(small, tmp_path):
    variants = {"one": {}, "sharded": {"ranks": 2, "sharding": "full"}, "half": {"state_dtype": "bfloat16"}}
    for name, options in variants.items():
        small.train(tmp_path / name, num_training_steps=2, **options)
    rows, _ = compare(*(tmp_path / name for name in variants))
    per_value = {row["run"]: int(row["optimizer_state_bytes"]) / int(row["trainable_parameters"]) for row in rows}
    assert per_value == {"one": 8, "sharded": 8, "half": 4}


def test_a_named_set_and_the_published_style_perplexity_are_lm_eval_s(small, tmp_path, record):
    sets = [f"first={small.validation}", f"second={small.tokens}"]
    small.train(tmp_path / "run", val_data_path=sets, allow_val_overlap=True, eval_max_tokens=2000, total_batch_size=8)
    scoring = [f"--checkpoint={tmp_path}/run", f"--data_path={small.tokens}", "--max_length=48", "--max_tokens=2000"]
    scored = json.loads(run("lm-eval", *scoring, "--layout=pad", "--legacy_rows=16", "--json").stdout)
    (row,), (warning,) = compare("--val_set=second", "--legacy_rows=16", tmp_path / "run", record(20, "other"))
    assert float(row["perplexity"]) == pytest.approx(scored["perplexity"], rel=1e-5)
    batches = scored["legacy_batches"]
    assert math.log(float(row["published_perplexity"])) == pytest.approx(scored["loss"] * batches / (batches + 1))
    assert row["published_is_estimate"] == "1"
    assert "other: has no validation set called second" in warning
    refused("lm-eval", "compare", "--val_set=third", tmp_path / "run", saying="choose from first second")


@pytest.mark.parametrize(
    ("rows", "tokens", "ranks"),
    [(8, 700, 2), (3, 290, 1), (8, 100, 1), (6, 10**6, 1), (1, 500, 1)][: None if FULL else 2],
)
def test_the_published_style_perplexity_is_exact_for_the_run_s_batch(small, tmp_path, rows, tokens, ranks):
    options = {"eval_max_tokens": tokens, "total_batch_size": rows, "batch_size": 1, "num_training_steps": 2}
    small.train(tmp_path, val_data_path=f"own={small.validation}", ranks=ranks, sharding="full", **options)
    scoring = [f"--checkpoint={tmp_path}", f"--data_path={small.validation}", "--max_length=48", "--layout=pad"]
    scored = json.loads(run("lm-eval", *scoring, f"--max_tokens={tokens}", f"--legacy_rows={rows}", "--json").stdout)
    (row,), _ = compare(tmp_path, "--val_set=own")
    assert float(row["published_perplexity"]) == pytest.approx(scored["legacy_perplexity"], rel=1e-6)
    assert float(row["perplexity"]) == pytest.approx(scored["perplexity"], rel=1e-6)
    assert row["published_is_estimate"] == "0"


@pytest.mark.parametrize("options", [{"max_bad_updates": 1}, {"num_training_steps": 1}], ids=["step", "evaluation"])
def test_a_divergence_is_recorded_where_no_line_shows_it(small, tmp_path, options):
    small.train(tmp_path, status=1, lr=3e38, warmup_steps=0, val_data_path=small.validation, **options)
    assert update_metrics(tmp_path)[-1]["loss"] is not None
    assert " diverged " in run("lm-eval", "compare", tmp_path).stdout


@pytest.mark.skipif(SANITIZED, reason="the sanitizers keep freed memory")
@pytest.mark.parametrize("ranks", [1, 2] if FULL else [1])
def test_peak_memory_does_not_depend_on_saves_or_resumes(small, tmp_path, ranks):
    """A save's buffers take over 8 MiB here. Equal processes differ by a few pages of 2 MiB, as the libraries'
    addresses are random. The variable stops the heap from fragmenting differently in each."""
    options = {"embeddings_dims": 256, "num_training_steps": 3, "total_batch_size": 2, "batch_size": 1}
    options |= {"ranks": ranks, "sharding": "full", "env": {"MALLOC_MMAP_THRESHOLD_": "131072"}}
    small.train(tmp_path / "plain", **options)
    small.train(tmp_path / "saved", save_every=1, prompt="the", max_new_tokens=2, **options)
    small.train(tmp_path / "resumed", stop_after=1, status=75, **options)
    small.train(tmp_path / "resumed", **options)
    peaks = {row["run"]: int(row["peak_memory_bytes"]) for row in compare(*tmp_path.iterdir())[0]}
    assert len(peaks) == 3 and max(peaks.values()) - min(peaks.values()) < 6 * MIB, peaks
    before, *_, after = (line["max_memory"] for line in update_metrics(tmp_path / "saved"))
    assert after - before < 3 * MIB


def test_a_diverged_run_of_the_first_release_is_a_grid_point_without_its_model(record):
    runs = [record(score, lr=lr, model_config="m.json", settings={"model": CONFIG}) for score, lr in ((22, 1), (21, 2))]
    assert best(*runs, record(DIVERGED, lr=3, model_config="m.json")) == ([("adamw", 2)], "")
