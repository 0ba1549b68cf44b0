"""lm-train --plan, --batch_size auto and the refusal of a run that cannot fit, held to what real runs do."""

import json
import os
import resource
import shutil
import subprocess

import pytest
from support import emulated
from support.methods import options_of
from support.programs import ENVIRONMENT, FULL, ROOT, command, is_sanitized, refused, run
from support.results import saved_settings, update_metrics
from support.samples import bare_sample
from support.small_run import metrics

MIB = 1 << 20
SANITIZED = is_sanitized()
ON_ONE_CARD = [
    *("--optimizer=galore_adamw8bit_per_layer", "--rank=1024", "--master_weights=false", "--state_dtype=bfloat16"),
    *("--batch_size=16", "--max_length=256", "--activation_checkpointing"),
]


def model(size):
    return f"--model_config={ROOT}/configs/llama_{size}.json"


def plan(*arguments, **launch):
    return json.loads(run("lm-train", "--plan", "--json", *arguments, **launch).stdout)


def small_plan(small, ranks=1, **changes):
    return plan(*small.arguments(None, {"device": "cpu"} | changes), f"--ranks={ranks}")


def sample(cases, count):
    return cases if FULL else cases[:count]


def true_parameters(size):
    config = json.loads((ROOT / "configs" / f"llama_{size}.json").read_text())
    width = config["hidden_size"]
    block = 4 * width * width + 3 * width * config["intermediate_size"] + 2 * width
    return 2 * config["vocab_size"] * width + config["num_hidden_layers"] * block + width


@pytest.mark.parametrize("size", ["7b", "13b"])
def test_large_models_have_exact_sizes(size):
    """These widths need no padding on a GPU, but for the vocabulary's."""
    found, parameters = plan(model(size), "--device=cuda", "--optimizer=adamw"), true_parameters(size)
    config = json.loads((ROOT / "configs" / f"llama_{size}.json").read_text())
    padded = parameters + 2 * (-config["vocab_size"] % 64) * config["hidden_size"]
    memory = found["memory"]
    assert found["parameters"] == found["trainable_parameters"] == parameters
    assert memory["weights"] == 2 * padded + 4 * parameters
    assert (memory["gradients"], memory["optimizer"]) == (4 * padded, 8 * parameters)
    assert memory.pop("total") == sum(memory.values())
    assert found["checkpoint_bytes"] == 12 * parameters + 8 * (9 * config["num_hidden_layers"] + 3)


@pytest.mark.parametrize(("ranks", "memory"), sample([(1024, "24G"), (64, "24G"), (1024, "2G"), (1, "2G")], 1))
def test_a_plan_takes_under_a_second_and_writes_nothing(tmp_path, ranks, memory):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    words = [model("13b"), "--plan", "--ranks", ranks, "--device_memory", memory, "--sharding=full"]
    table = run("lm-train", *words, "--data_path=absent.h5", "--save_dir=run", cwd=tmp_path).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert SANITIZED or after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime < 1
    assert not list(tmp_path.iterdir())
    for row in (f"{ranks} x cuda in bfloat16", "13.0", "buffers" * (ranks > 1), "not measured", "does not fit"):
        assert row in table


@pytest.mark.parametrize("device", [["--device_memory=24G"], ["--device=cpu", "--dtype=bfloat16", "--threads=8"]])
def test_7b_takes_under_22_5_gigabytes(device):
    found = plan(model("7b"), *ON_ONE_CARD, *device)
    assert 20.7e9 < found["memory"]["total"] < 22.5e9
    assert found["memory"]["workspace"] > 8 * 4096 * 4096
    assert found["device"] == "cpu" or found["fits"]


def test_a_second_rank_adds_no_copy_of_the_gradient():
    """Under per-layer updates it adds one block's, which travels while the next is computed."""
    for options, blocks in ((["--optimizer=galore_adamw"], 0), (ON_ONE_CARD, 1)):
        one, two = (plan(model("7b"), "--device=cuda", *options, f"--ranks={n}")["memory"]["total"] for n in (1, 2))
        assert two - one == blocks * 4 * 4096 * (4 * 4096 + 3 * 11008 + 2)


@pytest.mark.parametrize("size", ["60m", "350m"])
def test_four_ranks_hold_at_most_35_percent_each(size):
    def held(ranks):
        memory = plan(model(size), "--device=cpu", "--sharding=full", f"--ranks={ranks}")["memory"]
        return memory["weights"] + memory["gradients"] + memory["optimizer"]

    assert 0.25 <= held(4) / held(1) <= 0.35


LARGE_RUNS = [
    ("60m", 1, []),
    ("60m", 1, ["--optimizer=galore_adamw", "--rank=128"]),
    ("60m", 1, ["--dtype=bfloat16", "--master_weights=false", "--optimizer=adam8bit_per_layer"]),
    ("60m", 1, ["--threads=16", "--max_length=256"]),
    ("60m", 1, ["--dtype=bfloat16", "--threads=16", "--max_length=256"]),
    ("60m", 2, ["--sharding=optimizer"]),
    ("60m", 4, ["--sharding=full"]),
    ("350m", 1, []),
    ("350m", 4, ["--sharding=full"]),
]


@pytest.mark.skipif(SANITIZED, reason="the sanitizers take memory of their own")
@pytest.mark.parametrize(("size", "ranks", "options"), sample(LARGE_RUNS, 1))
def test_the_plan_is_within_5_percent_of_a_run(tmp_path, size, ranks, options):
    bare_sample(tmp_path / "tokens.bin", range(32000))
    words = [model(size), "--device=cpu", "--threads=1", "--max_length=64", f"--total_batch_size={ranks}", *options]
    words += [f"--data_path={tmp_path}/tokens.bin", f"--save_dir={tmp_path}/run", "--warmup_steps=0"]
    words += [f"--num_training_steps={2 if FULL else 1}"]
    planned = plan(*words, f"--ranks={ranks}")
    with subprocess.Popen(command("lm-train", *words, ranks=ranks), env=ENVIRONMENT) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    saved = sum(path.stat().st_size for path in tmp_path.glob("run/model_*/*"))
    logged, resident = update_metrics(tmp_path / "run")[-1]["max_memory"], usage.ru_maxrss * 1024
    shutil.rmtree(tmp_path / "run")
    print(f"planned {planned['memory']['total'] / MIB:.0f}, logged {logged / MIB:.0f}, peak {resident / MIB:.0f} MiB")
    assert planned["memory"]["total"] == pytest.approx(logged, rel=0.05)
    assert planned["memory"]["total"] == pytest.approx(resident, rel=0.05)
    assert planned["checkpoint_bytes"] == pytest.approx(saved, rel=0.01)


@pytest.mark.parametrize(("ranks", "method"), sample([(1, "adamw"), (1, "galore_adamw"), (2, "adam8bit")], 1))
def test_a_gpus_total_is_what_the_run_allocates(small, tmp_path, ranks, method):
    """Only cuSOLVER's work is an estimate, and an upper one."""
    options = options_of(method, tmp_path, num_training_steps=1, total_batch_size=2, sharding="full", device="cuda")
    planned = small_plan(small, ranks, **options)["memory"]
    small.train(tmp_path / "run", ranks, prefix=emulated.prefix(devices=ranks), **options)
    spare = planned["total"] - update_metrics(tmp_path / "run")[0]["max_memory"]
    assert 0 < spare < planned["workspace"] if "galore" in method else spare == 0


TRAFFIC = [
    ("galore_adamw", 3, {"sharding": "full", "project_early": True, "grad_clipping": 0, "batch_size": 2}),
    ("adamw", 2, {}),
    ("lora", 3, {"sharding": "optimizer"}),
    ("golore", 2, {"sharding": "optimizer"}),
    ("galore_adamw", 2, {}),
    ("galore_adamw", 2, {"project_early": True, "grad_clipping": 0}),
    ("sltrain", 2, {"sharding": "full", "dtype": "bfloat16"}),
    ("adam8bit_per_layer", 2, {"sharding": "full", "grad_clipping": 0}),
]


@pytest.mark.parametrize(("method", "ranks", "changes"), sample(TRAFFIC, 1))
def test_planned_traffic_is_the_metric(small, tmp_path, method, ranks, changes):
    options = options_of(method, tmp_path, layout="stream", num_training_steps=5, **changes)
    planned = small_plan(small, ranks, **options)
    small.train(tmp_path / "run", ranks, **options)
    sent = [line["bytes_sent"] for line in update_metrics(tmp_path / "run")]
    assert sent[2] == planned["bytes_sent"] > 0
    assert sent[4] == planned["bytes_sent_at_refresh"]


def test_the_fullest_of_many_ranks_has_the_unsplit_head():
    """Adafactor's factored state keeps the embedding whole, so two ranks of the 64 have far more than the others."""
    memory = plan(model("60m"), "--device=cpu", "--optimizer=adafactor", "--sharding=full", "--ranks=64")["memory"]
    assert memory["weights"] >= 4 * 32000 * 512


def test_auto_takes_the_largest_batch_that_fits_and_replays(small, tmp_path):
    options = {"sharding": "full", "num_training_steps": 3}
    limit = small_plan(small, 2, batch_size=3, **options)["memory"]["total"]
    for memory, rows in ((limit, 3), (limit - 1, 2), (2 * limit, 6)):
        found = small_plan(small, 2, batch_size="auto", device_memory=memory, **options)
        assert found["batch_size"] == rows == min(found["largest_batch_size"], 6) and found["fits"]
    log = small.train(tmp_path / "run", 2, batch_size="auto", device_memory=limit, **options).stderr
    assert "--batch_size auto chose 3" in log
    assert saved_settings(tmp_path / "run")["options"]["batch_size"] == 3
    run("lm-train", "--config", tmp_path / "run/settings.json", "--save_dir", tmp_path / "replay", ranks=2)
    assert metrics(tmp_path / "replay") == metrics(tmp_path / "run")


def test_auto_gives_per_layer_updates_one_micro_batch(small):
    options = {"batch_size": "auto", "per_layer": True, "grad_clipping": 0}
    found = small_plan(small, **options)
    assert (found["batch_size"], found["micro_batches"]) == (11, 1)
    tight = small_plan(small, device_memory=found["memory"]["total"] - 1, **options)
    assert (tight["batch_size"], tight["fits"], tight["largest_batch_size"]) == (11, False, 10)


ONE_ROW = {"batch_size": 1}
LEAST = ONE_ROW | {"activation_checkpointing": "block"}
ONE_BATCH = {"batch_size": None, "total_batch_size": 11, "per_layer": True, "grad_clipping": 0}
NARROW = dict.fromkeys(["dtype", "state_dtype", "grad_dtype"], "bfloat16")
# Each run is given one byte less than it needs.
ADVICE = [
    (1, {}, "--batch_size 3"),
    (2, LEAST, "--sharding optimizer"),
    (1, {"total_batch_size": None}, "--batch_size 2 --gradient_accumulation 2"),
    (1, LEAST, "--grad_dtype bfloat16, which changes the result"),
    (1, {"batch_size": None, "micro_batch_size": 4}, "--micro_batch_size 3"),
    (1, ONE_ROW, "--activation_checkpointing cheap"),
    (1, {"batch_size": "auto", "total_batch_size": 1}, "--activation_checkpointing cheap"),
    (1, LEAST | {"total_batch_size": 1, "grad_clipping": 0}, "--per_layer"),
    (1, LEAST | {"grad_dtype": "bfloat16"}, "--state_dtype bfloat16, which changes the result"),
    (1, LEAST | NARROW, "--master_weights false, which changes the result"),
    (
        1,
        LEAST | ONE_BATCH | NARROW | {"master_weights": False},
        "--batch_size 10 --total_batch_size 10, which changes the result",
    ),
]


@pytest.mark.parametrize(("ranks", "changes", "advice"), sample(ADVICE, 3))
def test_a_run_that_cannot_fit_is_told_what_would(small, tmp_path, ranks, changes, advice):
    changes = changes | {"num_training_steps": 2, "no_of_decoder_layers": 6}
    changes["device_memory"] = small_plan(small, ranks, **changes)["memory"]["total"] - 1
    line = small.refuse(tmp_path / "run", ["a rank needs", "activations"], ranks, **changes)
    assert line.endswith(f"; it would fit with {advice}") and not (tmp_path / "run").exists()
    flags = advice.split(",")[0]
    assert small_plan(small, ranks, **changes)["advice"]["flags"] == flags
    run("lm-train", *small.arguments(tmp_path / "run", changes), *flags.split(), ranks=ranks)


def test_a_resumed_run_is_not_told_to_change_its_result(small, finished):
    limit = small_plan(small, **LEAST)["memory"]["total"] - 1
    assert "_dtype" not in small.refuse(finished, ["a rank needs"], device_memory=limit, **LEAST)


def test_advice_gives_up_as_few_rows_as_it_can():
    words = ["--device_memory=24G", "--optimizer=galore_adamw8bit", "--grad_clipping=0", "--recipe=galore_7b"]
    most = plan(*words, *ON_ONE_CARD, "--grad_dtype=bfloat16", "--total_batch_size=16")["largest_batch_size"]
    assert most > 16 and f"--total_batch_size {most} " in plan(*words)["advice"]["flags"]


def test_more_ranks_are_the_last_resort():
    words = ["--recipe=galore_7b", "--device_memory=24G"]
    advice = plan(*words)["advice"]
    flags = advice["flags"].split()
    assert advice["ranks"] > 1 and not advice["changes_result"]
    assert plan(*words, *flags, "--ranks", advice["ranks"])["fits"]
    fewer = plan(*words, "--ranks", advice["ranks"] // 2)["advice"]
    assert fewer["ranks"] == advice["ranks"] or fewer["changes_result"]
    assert f"on {advice['ranks']} such ranks with {advice['flags']}" in run("lm-train", "--plan", *words).stdout


def test_a_plan_takes_its_model_and_device_as_the_run_would(small, finished):
    assert plan("--init_from", finished)["parameters"] == small_plan(small)["parameters"]
    replayed = plan("--config", finished / "settings.json")
    assert (replayed["device"], replayed["dtype"], replayed["batch_size"]) == ("cpu", "float32", 4)
    assert replayed["available_memory"] < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    unsized = plan("--recipe=lora_60m", "--device=cuda")
    assert unsized["fits"] is None and unsized["trainable_parameters"] < unsized["parameters"]


SIZES = {
    "1.5T": 3 << 39,
    "24 GiB": 24 << 30,
    "80g": 80 << 30,
    "24GB": 24 << 30,
    "23028MiB": 23028 * MIB,
    "22.5e9": 225e8,
}


def test_sizes_are_read_as_people_write_them():
    for text, size in SIZES.items():
        assert plan(model("9m"), "--device=cpu", "--device_memory", text)["available_memory"] == size


BAD_PLANS = [
    (["--plan", "--device_memory=24"], ["--device_memory", "give a unit"]),
    (["--plan", "--device_memory=1,5T"], ["--device_memory", "not a size"]),
    (["--plan", "--batch_size=auto"], ["--batch_size auto", "--total_batch_size"]),
    (["--plan", "--batch_size=4M", "--max_length=1M"], ["--batch_size x --max_length"]),
    (["--plan", "--no_of_decoder_layers=1B"], ["--no_of_decoder_layers", "at most"]),
    (["--plan", "--per_layer", "--grad_clipping=1"], ["--per_layer", "--grad_clipping 0"]),
    (["--ranks=4"], ["--ranks is for --plan"]),
    (["--json"], ["--json is for --plan"]),
    (["--plan", "--ranks=0"], ["--ranks", "at least 1"]),
    (["--plan", "--device_memory=nanG"], ["not a size"]),
    (["--plan", "--device_memory=1e30G"], ["not a size"]),
]


@pytest.mark.parametrize(("words", "saying"), sample(BAD_PLANS, 4))
def test_bad_plans_are_refused(words, saying):
    refused("lm-train", model("60m"), *words, saying=saying)


def test_the_largest_sizes_do_not_overflow(tmp_path):
    width, path = 1 << 18, tmp_path / "config.json"
    config = {"vocab_size": 1 << 24, "hidden_size": width, "intermediate_size": width, "num_attention_heads": 1024}
    path.write_text(json.dumps(config | {"num_hidden_layers": 64}))
    words = ["--model_config", path, "--device=cuda", "--max_length=1M"]
    found = plan(*words, "--batch_size=64")
    assert found["parameters"] == 2 * (1 << 24) * width + 64 * (7 * width * width + 2 * width) + width
    assert found["memory"]["total"] > found["memory"]["activations"] > 64 * 64e6 * width * 2
    many = ["--batch_size=1", "--total_batch_size=4M", "--ranks=2", "--sharding=full"]
    refused("lm-train", "--plan", *words, *many, saying=["exabytes", "--total_batch_size"])
    path.write_text(json.dumps(config | {"num_hidden_layers": 1, "hidden_size": 1 << 40}))
    refused("lm-train", "--plan", *words, saying=["hidden_size", "too large"])
