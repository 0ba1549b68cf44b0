"""Stopping changes no bit, and a run is never lost or silently started again."""

import json
import resource
import shutil
import subprocess

import h5py
import numpy as np
import pytest
from support.programs import ENVIRONMENT, ROOT, command, run
from support.results import checkpoint_weights, saved_settings
from support.small_run import CONFIG, folder_bytes, metrics

SAMPLES = ROOT / "tests" / "samples"


@pytest.mark.parametrize(("layout", "ranks", "threads"), [("pad", 1, 2), ("pack", 2, 1), ("stream", 3, 1)])
def test_stop_and_resume_gives_the_same_bits(small, tmp_path, layout, ranks, threads):
    options = {"layout": layout, "ranks": ranks, "threads": threads, "num_training_steps": 24}
    options |= {"val_data_path": small.validation, "eval_every": 5, "eval_at_begining": True}
    assert "the data now repeats" in small.train(tmp_path / "straight", **options).stderr
    for stop in (1, 5, 17):
        small.train(tmp_path / "broken", stop_after=stop, status=75, **options)
    assert "resuming from" in small.train(tmp_path / "broken", stop_after=17, **options).stderr
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "straight")
    assert folder_bytes(tmp_path / "broken" / "model_24") == folder_bytes(tmp_path / "straight" / "model_24")


def test_a_checkpoint_has_true_shapes_and_all_state(finished):
    weights = checkpoint_weights(finished, 12)
    assert weights["lm_head.weight"].shape == (257, 40) and weights["model.norm.weight"].shape == (40,)
    assert weights["model.layers.1.mlp.down_proj.weight"].shape == (40, 75)
    state = {}
    for path in (finished / "model_12").glob("optimizer-*.h5"):
        with h5py.File(path) as file:
            state |= {name: array[()] for name, array in file.items()}
    assert len(state) == 3 * len(weights) == 3 * 21
    for name, weight in weights.items():
        assert state[f"{name}.exp_avg"].shape == state[f"{name}.exp_avg_sq"].shape == weight.shape
        assert state[f"{name}.step"] == [12]


def test_a_kill_during_a_save_costs_only_the_updates_since_the_last(small, finished, tmp_path):
    save_dir = shutil.copytree(finished, tmp_path / "run")
    (save_dir / "model_12").rename(save_dir / "model_9.partial")
    with open(save_dir / "metrics.jsonl", "a") as file:
        file.write('{"update_step": 1')
    small.train(save_dir)
    assert metrics(save_dir) == metrics(finished)
    assert folder_bytes(save_dir / "model_12") == folder_bytes(finished / "model_12")
    assert sorted(path.name for path in save_dir.iterdir()) == sorted(path.name for path in finished.iterdir())


def test_damage_never_leads_to_a_silent_restart(small, finished, tmp_path):
    save_dir = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(save_dir / "model_12")
    path = save_dir / "model_6" / "weights-00000.h5"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    before = folder_bytes(save_dir)
    small.refuse(save_dir, [path, "checksum"])
    assert folder_bytes(save_dir) == before
    path.unlink()
    small.refuse(save_dir, [path, "no checkpoint"])


def test_a_failed_save_keeps_the_last_checkpoint(small, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, 16 << 20))  # above what MPI's shared memory needs

    config = tmp_path / "large.json"
    config.write_text(json.dumps(CONFIG | {"vocab_size": 80000}))
    save_dir, options = tmp_path / "run", {"model_config": config, "num_training_steps": 2, "total_batch_size": 2}
    small.train(save_dir, stop_after=1, status=75, **options)
    kept = folder_bytes(save_dir / "model_1")
    result = run("lm-train", *small.arguments(save_dir, options), status=1, preexec_fn=limit_file_size)
    assert "optimizer-00000.h5: cannot write" in result.stderr.splitlines()[-1]
    assert {path.name for path in save_dir.iterdir()} == {"metrics.jsonl", "model_1", "settings.json", "tensorboard"}
    assert folder_bytes(save_dir / "model_1") == kept


def test_settings_that_shape_the_result_may_not_change(small, finished, tmp_path):
    other = tmp_path / "other.json"
    other.write_text(json.dumps(CONFIG | {"rope_theta": 500}))
    before = folder_bytes(finished)
    small.refuse(finished, ["model_12", "--lr 0.003, not 0.001"], lr=1e-3)
    small.refuse(finished, ["--total_batch_size 11"], total_batch_size=12)
    small.refuse(finished, ["other data", small.tokens], data_path=small.tokens)
    small.refuse(finished, [other, "rope_theta"], model_config=other)
    assert folder_bytes(finished) == before


def test_every_option_is_compared_on_resume_or_known_to_leave_the_result_alone(finished):
    by_the_model = "model_config embeddings_dims no_of_heads no_kv_heads no_of_decoder_layers vocab_size"
    by_hashes = "data_path tokenizer_path"
    by_what_they_set = "gradient_accumulation max_train_tokens max_epochs"
    at_the_start_only = "init_from continue_from reset_schedule"
    rounding = "batch_size sharding activation_checkpointing per_layer project_early device threads device_memory"
    rounding += " optimizer_batch_memory refresh_memory shard_group_size"
    stretches = "save_dir save_every checkpoint_interval keep_checkpoints keep_only_last_model wall_time stop_after"
    stretches += " background_save"
    watching = "max_lr_after_reset val_data_path val_set allow_val_overlap eval_every eval_max_tokens eval_at_begining"
    watching += " log_tensors_every log_spectra_every save_gradients_every"
    samples = "prompt max_new_tokens temperature top_k top_p"
    giving_up = "claim_timeout max_bad_updates watchdog_timeout watchdog_slow_timeout"
    labels = "wandb_project_name entity model_name name tags"
    groups = [
        by_the_model,
        by_hashes,
        by_what_they_set,
        at_the_start_only,
        rounding,
        stretches,
        watching,
        samples,
        giving_up,
        labels,
    ]
    compared = json.loads((finished / "model_12" / "training_state.json").read_text())["settings"]
    assert saved_settings(finished)["options"].keys() - compared.keys() <= set(" ".join(groups).split())


def test_a_change_by_way_of_another_option_is_refused_by_that_name(small, finished):
    small.refuse(finished, ["--num_training_steps 12, not 13", "--max_epochs"], num_training_steps=None, max_epochs=1)
    small.refuse(finished, ["--max_train_tokens"], num_training_steps=None, max_train_tokens="1M")
    small.refuse(finished, ["--total_batch_size 11, not 8", "ranks"], total_batch_size=None, ranks=2)
    small.refuse(finished, ["num_hidden_layers"], no_of_decoder_layers=3)


def test_the_same_ids_from_another_tokenizer_are_refused(small, finished, tmp_path):
    tokenizer = shutil.copytree(finished / "model_12", tmp_path / "tokenizer") / "tokenizer.json"
    text = tokenizer.read_text()
    tokenizer.write_text(text.replace('"Y":', '"?!":').replace('"Z":', '"Y":').replace('"?!":', '"Z":'))
    run("lm-tokenize", "--tokenizer", tokenizer, "--output", tmp_path, small.tokens.with_suffix(".jsonl"))
    assert (tmp_path / "train.bin").read_bytes() == small.tokens.read_bytes()
    small.train(tmp_path / "run", data_path=small.tokens, stop_after=1, status=75)
    small.refuse(tmp_path / "run", ["another tokenizer", tmp_path / "train.bin"], data_path=tmp_path / "train.bin")


def test_a_finished_run_does_nothing_more(small, finished, tmp_path):
    def snapshot():
        return {path: path.is_file() and (path.stat().st_ino, path.stat().st_mtime_ns) for path in save_dir.rglob("*")}

    save_dir = shutil.copytree(finished, tmp_path / "run")
    before = snapshot()
    assert "had already finished" in small.train(save_dir, save_every=6, ranks=2).stderr
    assert snapshot() == before and folder_bytes(save_dir) == folder_bytes(finished)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("length", "last"), [({"max_epochs": 2}, 12 + 2 * 40 // 11), ({"max_train_tokens": 10600}, 20)]
)
def test_a_second_phase_on_new_data_resumes_under_the_same_command(small, finished, tmp_path, in_place, length, last):
    options = length | {"data_path": small.validation, "num_training_steps": None, "reset_schedule": True}
    options |= {"keep_only_last_model": True} if in_place else {"continue_from": finished}
    straight, broken = tmp_path / "straight", tmp_path / "broken"
    if in_place:
        shutil.copytree(finished, straight)
        shutil.copytree(finished, broken)
    small.train(straight, **options)
    for stop in (13, 17):
        small.train(broken, stop_after=stop, status=75, **options)
    small.train(broken, **options)
    assert "had already finished" in small.train(broken, **options).stderr
    lines = metrics(broken)
    assert lines == metrics(straight) and [line["update_step"] for line in lines] == list(
        range(1 if in_place else 13, last + 1)
    )
    assert [line["lr"] for line in lines[12 - last :][:3]] == [0, 1.5e-3, 3e-3]
    assert folder_bytes(broken / f"model_{last}") == folder_bytes(straight / f"model_{last}")


def test_a_missed_evaluation_is_made_up_once(small, finished, tmp_path):
    save_dir = shutil.copytree(finished, tmp_path / "run")
    for _ in range(2):
        small.train(save_dir, ranks=2, val_data_path=small.validation)
    assert [line["update_step"] for line in metrics(save_dir) if "eval_loss" in line] == [12]


def test_an_export_in_a_save_dir_hides_no_later_checkpoint(small, finished, tmp_path):
    save_dir = shutil.copytree(finished, tmp_path / "run")
    run("lm-convert", save_dir / "model_6", save_dir)
    assert "model_12" in run("lm-eval", "--checkpoint", save_dir, "--data_path", small.validation).stderr


def run_in_two_views(first, second, program, *arguments):
    """Two ranks whose relative paths lead to different folders, as with a stale or unshared file system."""
    launcher, _, _, *words = command(program, *arguments, ranks=2)
    launch = [launcher, "-n", "1", "-wdir", first, *words, ":", "-n", "1", "-wdir", second, *words]
    return subprocess.run(launch, capture_output=True, text=True, timeout=120, env=ENVIRONMENT)


def test_ranks_never_mix_two_checkpoints_or_save_half_of_one(small, finished, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    shutil.copytree(finished, first / "source")
    shutil.copytree(finished / "model_6", second / "source" / "model_6")
    for program, arguments in [
        ("lm-train", small.arguments(tmp_path / "run", {"init_from": "source"})),
        ("lm-eval", ["--checkpoint", "source", "--data_path", small.validation]),
    ]:
        result = run_in_two_views(first, second, program, *arguments)
        assert result.returncode == 2 and "source/model_12" in result.stderr

    result = run_in_two_views(first, second, "lm-train", *small.arguments("run", {}))
    assert result.returncode == 1 and "all nodes share" in result.stderr and not list(first.glob("run/model_*"))


def test_epochs_of_new_data_count_from_its_first_row(small, finished, tmp_path):
    options = {"continue_from": finished, "data_path": small.validation, "num_training_steps": None, "max_epochs": 2}
    small.train(tmp_path, stop_after=14, status=75, **options)
    small.train(tmp_path, **options)
    assert [line["update_step"] for line in metrics(tmp_path)] == list(range(13, 13 + 2 * 40 // 11))


def test_continuing_without_the_optimizers_files(small, finished, tmp_path):
    source = shutil.copytree(finished, tmp_path / "source")
    for path in source.glob("model_12/optimizer-*"):
        path.unlink()
    assert "source/model_6 after step 6" in small.train(tmp_path / "older", continue_from=source).stderr
    assert "warm start" in small.train(tmp_path / "warm", continue_from=source / "model_12").stderr


def test_saved_settings_replay_the_run(small, tmp_path):
    small.train(tmp_path / "first", total_batch_size=None, gradient_accumulation=2, stop_after=3, status=75)
    run("lm-train", "--config", tmp_path / "first" / "settings.json", "--save_dir", tmp_path / "second")
    run("lm-train", "--config", tmp_path / "first" / "settings.json")
    assert len(metrics(tmp_path / "first")) == 12 and metrics(tmp_path / "first") == metrics(tmp_path / "second")


def test_continue_from_restores_all_and_init_from_only_the_weights(small, finished, tmp_path):
    small.train(tmp_path / "continued", model_config=None, continue_from=finished / "model_6")
    assert metrics(tmp_path / "continued") == metrics(finished)[6:]
    assert folder_bytes(tmp_path / "continued" / "model_12") == folder_bytes(finished / "model_12")

    small.train(tmp_path / "started", model_config=None, init_from=finished, num_training_steps=1)  # at a rate of 0
    started, source = checkpoint_weights(tmp_path / "started", 1), checkpoint_weights(finished, 12)
    assert all(np.array_equal(started[name], source[name]) for name in source)


def test_a_version_1_checkpoint_resumes_to_the_recorded_loss(tmp_path):
    save_dir = shutil.copytree(SAMPLES / "run-v1", tmp_path / "run")
    data = next((SAMPLES / "dataset-v1").glob("*.h5"))
    places = ["--save_dir", save_dir, "--data_path", data, "--model_config", save_dir / "model_2" / "config.json"]
    log = run("lm-train", "--config", save_dir / "settings.json", *places).stderr
    assert "resuming from" in log
    recorded = metrics(SAMPLES / "run-v1")
    assert [line["update_step"] for line in recorded] == [1, 2, 3, 4, 5]
    assert [line["loss"] for line in metrics(save_dir)] == pytest.approx([line["loss"] for line in recorded], abs=1e-5)
