"""Seeing inside a run changes no bit of it, costs nothing when it is off, and gives each step's records once."""

import errno
import json
import shlex
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import emulated
from support.file_faults import with_file_fault
from support.inspecting import INSPECTED, saved_gradients, tensor_lines
from support.methods import DROPOUT, METHODS, ONE_PASS, UPDATES, options_of, two_rows
from support.programs import FULL, run
from support.results import checkpoint_weights, saved_settings, update_metrics
from support.small_run import folder_bytes, metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

EARLY = {"project_early": "true", "grad_clipping": 0}
PER_LAYER = ONE_PASS | {"per_layer": "true"}
NARROW = {"dtype": "bfloat16", "master_weights": "false", "state_dtype": "bfloat16"}
BATCHED = {"optimizer_batch_memory": "1M"}
DEEP = {"model": {"num_hidden_layers": 3, "tie_word_embeddings": True}}
QUERY = "model.layers.0.self_attn.q_proj.weight"


def check_same_training(found, expected, step=UPDATES):
    plain = [{key: line[key] for key in line if not key.startswith("optimizer/")} for line in metrics(found)]
    assert plain == metrics(expected)
    assert folder_bytes(found / f"model_{step}") == folder_bytes(expected / f"model_{step}")


WAYS = [
    ("galore_adamw", EARLY | DROPOUT | DEEP | {"batch_size": 2, "ranks": 2, "sharding": "full"}),
    ("galore_adamw8bit_per_layer", EARLY | NARROW | BATCHED | {"ranks": 2, "sharding": "optimizer"}),
    ("golore", {"dtype": "float16", "loss_scale": 1000, "batch_size": 2}),
    ("fira_adamw", NARROW | BATCHED),
    ("ldadam", NARROW | BATCHED | {"ranks": 2}),
    ("relora", PER_LAYER | {"dtype": "bfloat16"}),
    ("schedule_free_adamw", {"save_every": 2}),
    ("cola", {"activation_checkpointing": "block"}),
    ("sltrain", {"ranks": 2, "sharding": "full", "dtype": "bfloat16"}),
]


@pytest.mark.parametrize(("name", "changes"), WAYS + [(name, {}) for name in METHODS if FULL], ids=str)
def test_no_bit_of_the_training_changes(name, changes, runs):
    found = runs.train(name, **changes, **INSPECTED)
    check_same_training(found, runs.train(name, **changes))
    assert list(tensor_lines(found)) == list(range(1, UPDATES + 1))


def check_same_records(found, expected, steps, tolerance):
    """An error counts against a tensor's largest singular value, and a stable rank follows from those."""
    for step in steps:
        ours, theirs = tensor_lines(found)[step], tensor_lines(expected)[step]
        assert list(ours) == list(theirs)
        for name, line in theirs.items():
            assert ours[name].keys() == line.keys()
            for key, value in line.items():
                allowed = tolerance * np.max(value or 0)
                assert ours[name][key] == pytest.approx(value, abs=allowed), (step, name, key)
        ours, theirs = saved_gradients(found, step), saved_gradients(expected, step)
        assert ours.keys() == theirs.keys()
        for name, gradient in theirs.items():
            assert np.linalg.norm(ours[name] - gradient) <= tolerance * np.linalg.norm(gradient), (step, name)


SMOOTH = DEEP | {"grad_clipping": 0, "adam_eps": 1e-2, "lr": 0.05, "num_training_steps": 3} | INSPECTED


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"ranks": 3, "batch_size": 1}, 1e-3),
        ({"ranks": 3, "sharding": "optimizer", "project_early": "true"}, 1e-3),
        (PER_LAYER | {"ranks": 2, "sharding": "full"}, 1e-3),
        ({"ranks": 4, "shard_group_size": 2, "batch_size": 1}, 1e-3),
        ({"dtype": "float16", "loss_scale": 1000}, 5e-2),
    ],
    ids=str,
)
def test_the_records_do_not_depend_on_how_the_step_is_run(changes, tolerance, runs):
    found, expected = runs.train("galore_adamw", **SMOOTH | changes), runs.train("galore_adamw", **SMOOTH)
    check_same_records(found, expected, [1, 2, 3], tolerance)


def test_the_emulator_gives_the_same_records_and_keeps_its_bits(small, tmp_path):
    options = options_of("galore_adamw", tmp_path, **two_rows("galore_adamw") | SMOOTH | EARLY | {"model": {}})
    options |= {"num_training_steps": 2, "dtype": "float32"} | dict.fromkeys(INSPECTED, 2)
    small.train(tmp_path / "cpu", **options)
    options |= {"device": "cuda", "prefix": emulated.prefix()}
    small.train(tmp_path / "on", **options)
    small.train(tmp_path / "off", **options | dict.fromkeys(INSPECTED))
    check_same_records(tmp_path / "on", tmp_path / "cpu", [2], 1e-3)
    check_same_training(tmp_path / "on", tmp_path / "off", 2)


def records(save_dir):
    kept = ("tensors.jsonl", "gradients", "initial_weights")
    return {name: data for name, data in folder_bytes(save_dir).items() if name.startswith(kept)}


def scalars(save_dir, tag):
    return [
        (event.step, event.value) for event in EventAccumulator(str(save_dir / "tensorboard")).Reload().Scalars(tag)
    ]


PERIODS = {"log_tensors_every": 2, "log_spectra_every": 3, "save_gradients_every": 2}


def test_after_a_crash_each_step_is_recorded_once(small, runs, tmp_path):
    changes = PERIODS | {"save_every": 3, "ranks": 2, "sharding": "full"}
    straight, crashed = runs.train("galore_adamw", **changes), tmp_path / "crashed"
    lines = tensor_lines(straight)
    assert {step: "grad_stable_rank" in lines[step][QUERY] for step in lines} == {2: False, 3: True, 4: False, 6: True}
    assert [line["update_step"] for line in metrics(straight) if "optimizer/kept_energy" in line] == list(lines)

    shutil.copytree(straight, crashed)
    for step in (6, 7):
        shutil.rmtree(crashed / f"model_{step}")
    with (crashed / "tensors.jsonl").open("a") as file:
        file.write('{"update_step": 8, "ten')
    for name in ("step_8.safetensors.partial-1", "step_8.safetensors.notes"):
        (crashed / "gradients" / name).write_text("torn")
    small.train(crashed, **options_of("galore_adamw", tmp_path, **changes))
    assert records(crashed) == records(straight) | {"gradients/step_8.safetensors.notes": b"torn"}
    for key in ("grad_norm", "weight_norm", "update_norm", "kept_energy", "total_change_stable_rank"):
        expected = [(step, np.float32(lines[step][QUERY][key])) for step in lines if key in lines[step][QUERY]]
        assert scalars(crashed, f"{key}/{QUERY}") == expected
    assert [step for step, _ in scalars(crashed, "optimizer/kept_energy")] == list(lines)


def test_a_resume_may_switch_them_on_and_off(small, runs, tmp_path):
    save_dir, options = tmp_path / "run", options_of("adamw", tmp_path)
    small.train(save_dir, **options, stop_after=2, status=75)
    assert records(save_dir) == {}
    assert "weights after step 2" in small.train(save_dir, **options, **INSPECTED, stop_after=3, status=75).stderr
    small.train(save_dir, **options, stop_after=5, status=75)
    small.train(save_dir, **options, log_spectra_every=7)
    check_same_training(save_dir, runs.train("adamw"))

    assert list(tensor_lines(save_dir)) == [3, 7]
    line, change = tensor_lines(save_dir)[7][QUERY], [checkpoint_weights(save_dir, step)[QUERY] for step in (7, 2)]
    expected = np.linalg.svd(change[0] - change[1], compute_uv=False)
    assert line["change_since_step"] == 2
    assert line["total_change_singular_values"] == pytest.approx(expected, abs=1e-5 * expected[0])

    (save_dir / "model_7").rename(tmp_path / "last")
    (save_dir / "initial_weights/step_2.safetensors").write_text("damaged")
    small.refuse(save_dir, saying=["step_2.safetensors", "move it away"], **options, log_spectra_every=7)


def test_compare_takes_an_inspected_run_for_another_seed(runs):
    seeds = [runs.train("adamw", **runs.evaluating(), **changes) for changes in ({"seed": 1}, PERIODS)]
    shown = run("lm-eval", "compare", *seeds)
    assert shown.stdout.count("/run") == 1 and "_every" not in shown.stdout + shown.stderr


def test_a_new_run_moves_earlier_records_aside(small, runs, tmp_path):
    earlier, save_dir = runs.train("adamw", **runs.evaluating(), **PERIODS), tmp_path / "run"
    shutil.copytree(earlier, save_dir, ignore=shutil.ignore_patterns("model_*"))
    small.train(save_dir, **options_of("adamw", tmp_path))
    moved = {name.replace(".replaced", ""): data for name, data in records(save_dir).items() if ".replaced" in name}
    assert moved == records(earlier) and len(records(save_dir)) == len(moved)


def add_files_of_the_user(save_dir):
    """They are as like lm-train's own as a user's script would make them."""
    for folder, step in (("gradients", 1), ("gradients", 4), ("gradients", 99), ("initial_weights", 0)):
        (save_dir / folder).mkdir(parents=True, exist_ok=True)
        save_file({QUERY: np.ones((40, 40), "f")}, save_dir / folder / f"step_{step}.safetensors", {"format": "pt"})
    lines = [json.dumps({"update_step": step, "tensor": QUERY, "grad_norm": 1}) for step in (1, 99)]
    (save_dir / "tensors.jsonl").write_text("\n".join(lines))
    return records(save_dir)


def test_a_user_s_files_of_these_names_stay_until_their_name_is_needed(small, tmp_path):
    save_dir, options = tmp_path / "run", options_of("adamw", tmp_path)
    mine = add_files_of_the_user(save_dir)
    small.train(save_dir, **options, stop_after=1, status=75)
    (save_dir / "parent_metrics.jsonl").write_text("my notes")
    small.train(save_dir, **options, stop_after=2, status=75)
    small.refuse(save_dir, saying=["step_0.safetensors", "did not write it"], **options, log_spectra_every=4)
    assert records(save_dir) == mine and (save_dir / "parent_metrics.jsonl").read_text() == "my notes"

    small.train(save_dir, **options, log_tensors_every=4, save_gradients_every=4)
    needed = ("tensors.jsonl", "gradients/step_4.safetensors")
    assert records(save_dir).items() >= {(name + ".replaced" * (name in needed), data) for name, data in mine.items()}
    assert list(tensor_lines(save_dir)) == [4] and len(saved_gradients(save_dir, 4)) > 1

    (save_dir / "model_7").rename(tmp_path / "last")
    shutil.copy(save_dir / needed[1], save_dir / "gradients/step_5.safetensors")
    small.train(save_dir, **options)
    assert [(save_dir / f"gradients/step_{step}.safetensors").exists() for step in (4, 5)] == [False, True]

    (tmp_path / "gradients").write_text("my notes")
    small.refuse(tmp_path, saying=["gradients", "no folder"], **options, save_gradients_every=4)


def test_frozen_tensors_have_no_records(runs):
    frozen = {"param_group": [f"{word} frozen=true" for word in ("q_proj", "embed_tokens", "input_layernorm")]}
    found = runs.train("adamw", **frozen, **INSPECTED, ranks=2, sharding="full")
    trained = {name for name in checkpoint_weights(found, UPDATES) if not any(w in name for w in ("q_", "emb", "inp"))}
    assert tensor_lines(found)[2].keys() == saved_gradients(found, 2).keys() == trained


def test_a_skipped_step_shows_its_overflow_and_changes_nothing(runs):
    found = runs.train("galore_adamw", dtype="float16", loss_scale=2**30, warmup_steps=0, **INSPECTED)
    assert update_metrics(found)[1]["skipped_updates"] == 2
    lines, gradients = tensor_lines(found)[2], saved_gradients(found, 2)
    assert not np.isfinite(gradients[QUERY]).all() and set(lines[QUERY]["update_singular_values"]) == {0}
    assert lines[QUERY]["grad_stable_rank"] is None and "kept_energy" not in lines[QUERY]
    for name, line in lines.items():
        assert line["update_norm"] == 0 and line["weight_norm"] > 0
        assert (line["grad_norm"] is not None) == np.isfinite(gradients[name]).all()


def test_a_full_disk_leaves_no_part_of_a_gradient_file(small, tmp_path):
    options = options_of("adamw", tmp_path, save_gradients_every=2, ranks=2, sharding="full")
    fault = with_file_fault(calls="write", place="step_4", occurrence=3, action="fail", amount=errno.ENOSPC)
    assert "step_4.safetensors" in small.train(tmp_path / "run", **options, prefix=fault, status=1).stderr
    assert list(records(tmp_path / "run")) == ["gradients/step_2.safetensors"]


def test_the_plan_has_their_memory_only_when_they_are_on():
    def needed(*flags):
        """The batch is tiny, since the spectra reuse the memory of the logits."""
        plan = ["--model_config=llama_60m", "--plan", "--json", "--device=cpu", "--batch_size=1", "--max_length=8"]
        return json.loads(run("lm-train", *plan, *flags).stdout)["memory"]["total"]

    weights, largest_unit = 4 * 58073600, 4 * (32000 + 1) * 512
    off, tensors = needed(), needed("--log_tensors_every=9")
    assert needed("--save_gradients_every=9") == off
    assert weights <= tensors - off <= 1.01 * weights
    assert needed("--log_spectra_every=9") > tensors + 4 * 2 * 1376 * 512
    per_layer = needed("--log_tensors_every=9", "--per_layer") - needed("--per_layer")
    assert largest_unit <= per_layer <= 1.01 * largest_unit


def plan_of(*flags):
    return json.loads(run("lm-train", "--plan", "--json", *flags).stdout)


@pytest.mark.parametrize("batch", [[], ["--batch_size=auto"], ["--batch_size=4"]], ids=str)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_sizes_are_chosen_as_without_them_and_the_advice_fits(device, batch):
    """A full GPU leaves the copy to the host, where a full CPU has to refuse."""
    flags = ["--model_config=llama_60m", "--optimizer=muon", "--total_batch_size=512", f"--device={device}", *batch]
    flags += ["--optimizer_batch_memory=256M"]
    wide = plan_of(*flags, "--device_memory=8G")
    flags += [f"--device_memory={(8 << 30) - wide['available_memory'] + wide['memory']['total'] + (4 << 20)}"]
    off, on = plan_of(*flags), plan_of(*flags, "--log_tensors_every=9")
    assert off["fits"] and on["batch_size"] == off["batch_size"] and on["fits"] == (device == "cuda")
    copy = 4 * off["parameters"] * (device == "cpu")
    assert on["memory"]["total"] - off["memory"]["total"] == pytest.approx(copy, abs=1 << 20)
    if device == "cpu":
        assert plan_of(*flags, "--log_tensors_every=9", *shlex.split(on["advice"]["flags"]))["fits"]
        assert (
            "it fits without --log_tensors_every" in run("lm-train", "--plan", *flags, "--log_tensors_every=9").stdout
        )


SHARDED = PER_LAYER | {"ranks": 2, "sharding": "full", "dtype": "bfloat16"}


@pytest.mark.parametrize("changes", [{}, SHARDED, NARROW | {"ranks": 2}] if FULL else [{}], ids=str)
def test_a_full_gpu_keeps_its_bits_and_gives_the_same_records(changes, small, tmp_path):
    """The embedding is large, so that the copy takes more memory than the GPU lacks."""
    options = options_of("adamw", tmp_path, **SMOOTH | {"model": {"vocab_size": 1000}, "num_training_steps": 2})
    options |= {"layout": "stream", "max_length": 8, "total_batch_size": 2, "dtype": "float32"}
    options |= dict.fromkeys(INSPECTED) | {"device": "cuda", "batch_size": "auto"} | changes
    overhead = (8 << 30) - plan_of(*small.arguments(tmp_path, options), "--device_memory=8G")["available_memory"]
    options |= dict.fromkeys(INSPECTED, 2) | {"prefix": emulated.prefix(races="ignore", devices=2)}
    small.train(tmp_path / "wide", **options)
    options |= {"device_memory": overhead + update_metrics(tmp_path / "wide")[-1]["max_memory"] - (32 << 10)}
    assert "copy the weights to the host" in small.train(tmp_path / "on", **options).stderr
    small.train(tmp_path / "off", **options | dict.fromkeys(INSPECTED))
    check_same_records(tmp_path / "on", tmp_path / "wide", [2], 1e-5)
    check_same_training(tmp_path / "on", tmp_path / "off", 2)
    for name in ("batch_size", "optimizer_batch_memory"):
        assert saved_settings(tmp_path / "on")["options"][name] == saved_settings(tmp_path / "off")["options"][name]
