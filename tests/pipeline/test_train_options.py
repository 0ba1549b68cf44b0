"""What lm-train's options mean, and what it shows."""

import json
import os
import pty
import subprocess

import numpy as np
import pytest
from support.programs import ENVIRONMENT, command, run
from support.results import checkpoint_weights
from support.small_run import CONFIG, made_up_texts, metrics


def test_metrics_have_the_promised_keys_and_count_real_tokens(small, tmp_path):
    small.train(tmp_path, data_path=small.tokens, shuffle="false", val_data_path=small.validation)
    *updates, evaluation = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert list(updates[0]) == [
        "update_step",
        "loss",
        "lr",
        "gradnorm",
        "tokens_seen",
        "throughput_tokens",
        "max_memory",
    ]
    assert list(evaluation)[:4] == ["update_step", "eval_loss", "eval_perplexity", "eval_tokens"]
    val_data_hash = json.loads((tmp_path / "settings.json").read_text())["val_data_hash"]
    assert 1 < evaluation.pop("legacy_perplexity") < evaluation["eval_perplexity"]
    assert dict(list(evaluation.items())[4:]) == {"val_data_hash": val_data_hash, "layout": "pad", "max_length": 48}
    lengths = [min(len(text) + 1, 48) for text in made_up_texts(150, 150)]
    assert [line["tokens_seen"] for line in updates] == [sum(lengths[: 11 * k]) for k in range(1, 13)]
    assert evaluation["eval_tokens"] == sum(min(len(text), 47) for text in made_up_texts(40, 40))


@pytest.mark.parametrize(
    ("options", "updates", "last_rate"),
    [
        ({"num_training_steps": None, "max_epochs": 0.5}, 6, 1 / 6),
        ({"num_training_steps": 100, "max_epochs": 0.5}, 6, 0.95),
        ({"max_train_tokens": "2.2K"}, 4, 1 / 4),
    ],
)
def test_the_length_of_a_run(small, tmp_path, options, updates, last_rate):
    small.train(tmp_path, scheduler="linear", warmup_steps=0, lr=1e-3, **options)
    lines = metrics(tmp_path)
    assert len(lines) == updates and lines[-1]["lr"] == pytest.approx(1e-3 * last_rate)
    assert (tmp_path / f"model_{updates}").is_dir()


def test_the_log_counts_slots_and_real_tokens_and_a_budget_ends_within_one_update(small, tmp_path):
    budget, slots = 3000, 11 * 48
    log = small.train(tmp_path, data_path=small.tokens, shuffle="false", max_train_tokens=budget).stderr
    updates = len(metrics(tmp_path))
    real = sum(min(len(text) + 1, 48) for text in made_up_texts(150, 150)[: 11 * updates])
    assert budget - slots < updates * slots <= budget
    assert f"exactly {real} real tokens, or {updates * slots} with the padding" in log and real < 0.8 * updates * slots


def test_the_last_line_has_the_exact_counts_without_padding_too(small, tmp_path):
    options = {"layout": "stream", "max_length": 16, "total_batch_size": 4, "num_training_steps": 2, "warmup_steps": 1}
    log = small.train(tmp_path, **options).stderr
    assert log.splitlines()[-1].endswith("exactly 128 real tokens, or 128 with the padding")


def test_a_typed_length_beats_a_saved_one(small, tmp_path):
    (tmp_path / "options.json").write_text('{"max_train_tokens": "5K"}')
    small.train(tmp_path / "typed", config=tmp_path / "options.json", num_training_steps=3)
    small.train(tmp_path / "epochs", num_training_steps=None, max_epochs=0.5)
    small.train(tmp_path / "longer", config=tmp_path / "epochs" / "settings.json", num_training_steps=9)
    assert [len(metrics(tmp_path / name)) for name in ("typed", "epochs", "longer")] == [3, 6, 9]


def test_settings_without_effect_get_a_notice(small, tmp_path):
    log = small.train(tmp_path, cooldown=3, recovery_steps=10, cycle_length=5, warmup_steps=None).stderr
    assert "--cooldown has no effect" in log and "--recovery_steps" not in log
    assert "one cycle" in log and "--warmup_steps is 1000" in log and "nothing is evaluated" in log


def test_initial_weights_follow_the_config_and_the_seed(small, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(CONFIG | {"residual_initializer_range": 0.3, "pad_token_id": 1}))
    for seed in (1, 2):
        small.train(tmp_path / str(seed), model_config=config, seed=seed, num_training_steps=1)  # at a rate of 0
    first, second = (checkpoint_weights(tmp_path / seed, 1) for seed in "12")
    for name, weight in first.items():
        if "norm" in name:
            assert (weight == 1).all()
        else:
            assert weight.std() == pytest.approx(0.3 if "o_proj" in name or "down_proj" in name else 0.08, rel=0.1)
            assert weight.all() and not np.array_equal(weight, second[name])
    assert not np.array_equal(*(first[f"model.layers.{i}.mlp.up_proj.weight"] for i in (0, 1)))


def test_flags_for_pytorch_get_a_notice_and_change_nothing(small, finished, tmp_path):
    log = small.train(tmp_path, workers=8, single_gpu=True, optimizer="AdamW", model_name="x").stderr
    assert "--workers has no effect" in log and "--single_gpu has no effect" in log
    assert metrics(tmp_path) == metrics(finished)


def checkpoints(save_dir):
    return sorted(int(path.parent.name.removeprefix("model_")) for path in save_dir.glob("model_*/weights-00000.h5"))


def test_the_clock_saves_and_stops_all_ranks_at_one_update(small, finished, tmp_path):
    """Only the second rank's time runs out."""
    late_limit = ("sh", "-c", 'exec "$@" --wall_time "$((PMI_RANK + OMPI_COMM_WORLD_RANK ? 1 : 1000000000))e-3"', "sh")
    small.train(tmp_path / "ranks", ranks=2, prefix=late_limit, status=75)
    assert checkpoints(tmp_path / "ranks") == [1]

    save_dir = tmp_path / "alone"
    small.train(save_dir, wall_time=1e-3, status=75)
    small.train(save_dir, checkpoint_interval=1e-9, stop_after=4, status=75)
    small.train(save_dir, checkpoint_interval=3600, wall_time=3600)
    assert checkpoints(save_dir) == [1, 2, 3, 4, 12] and metrics(save_dir) == metrics(finished)


def test_a_reset_schedule_starts_the_rate_and_the_rows_again(small, finished, tmp_path):
    small.train(tmp_path, continue_from=finished, reset_schedule=True, num_training_steps=24)
    first, second = metrics(finished), metrics(tmp_path)
    assert [line["lr"] for line in second] == [line["lr"] for line in first]
    assert second[0]["tokens_seen"] - first[-1]["tokens_seen"] == first[0]["tokens_seen"]


def test_an_earlier_run_without_a_checkpoint_keeps_its_metrics(small, tmp_path):
    earlier = '{"update_step": 1, "loss": 9.0}\n'
    (tmp_path / "metrics.jsonl").write_text(earlier)
    assert "starts from its beginning" in small.train(tmp_path, num_training_steps=2).stderr
    assert (tmp_path / "metrics.jsonl.replaced").read_text() == earlier and len(metrics(tmp_path)) == 2


@pytest.mark.parametrize(("lr", "updates"), [(1e30, 12), (1e39, 1)])
def test_a_diverged_run_stops_without_saving(small, tmp_path, lr, updates):
    result = small.train(tmp_path, ranks=2, lr=lr, num_training_steps=updates, warmup_steps=0, status=1)
    assert result.stderr.count("diverged") == 1 and not list(tmp_path.glob("model_*"))


def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(small, tmp_path):
    result = small.train(tmp_path / "log")
    assert result.stdout == "" and "12/12  loss" in result.stderr and "\033" not in result.stderr

    screen, terminal = pty.openpty()
    subprocess.run(
        command("lm-train", *small.arguments(tmp_path / "bar", {})), stderr=terminal, check=True, env=ENVIRONMENT
    )
    os.close(terminal)
    shown = b""
    while b"finished" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    assert b"\r\033[K[################] 12/12  loss" in shown and b"tokens/s" in shown and b"left" in shown


@pytest.mark.parametrize("program", ["lm-tokenize", "lm-shard", "lm-train", "lm-eval", "lm-convert"])
def test_help_and_version(program):
    text = run(program, "--help").stdout
    assert text.startswith(f"Usage: {program} ") and f"Examples:\n  {program} " in text.replace("mpiexec -n 4 ", "")
    assert run(program, "--version").stdout.startswith(f"{program} (lmsuite) ")


def test_z_loss_changes_the_gradient_but_no_reported_loss_and_binds_a_resume(small, tmp_path):
    """The learning rate is 0, so both runs have the same weights throughout."""
    options = {"lr": 0, "num_training_steps": 2, "val_data_path": small.validation}
    small.train(tmp_path / "plain", **options)
    small.train(tmp_path / "z", **options, z_loss=0.1, stop_after=1, status=75)
    small.refuse(tmp_path / "z", ["--z_loss 0.1, not 0.0"], **options)
    small.train(tmp_path / "z", **options, z_loss=0.1)
    plain, z = metrics(tmp_path / "plain"), metrics(tmp_path / "z")
    for step in range(2):
        assert z[step].pop("gradnorm") != plain[step].pop("gradnorm")
    assert z == plain and "eval_loss" in z[-1]
