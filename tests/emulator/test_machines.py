"""Machines with no usable card, too few, or one that fails."""

import re
import subprocess

import pytest
from support import emulated, traces
from support.programs import BUILD, ENVIRONMENT, command, refused, run
from support.small_run import metrics


def on_each_rank(setting):
    """A prefix under which every rank evaluates `setting`, with its own number in $rank."""
    return [*emulated.prefix(), "sh", "-c", f'rank=${{PMI_RANK:-$OMPI_COMM_WORLD_RANK}}; {setting} exec "$@"', "sh"]


@pytest.mark.parametrize(
    ("knobs", "saying"),
    [
        ({"driver": 0}, ["no NVIDIA driver", "--device cpu"]),
        ({"driver": 11040}, ["too old", "CUDA 11.4", "update it"]),
        ({"visible": ""}, ["no GPU is visible", "CUDA_VISIBLE_DEVICES"]),
        ({"outage": "fabric"}, ["not ready", "nvidia-fabricmanager"]),
        ({"capability": "7.5"}, ["compute capability 7.5", "A100"]),
        ({"memory": 16 << 20}, ["out of memory", "stop other programs"]),
        ({"memory": (288 << 20) + 4096}, ["a rank needs", "activations", "use more memory"]),
    ],
)
def test_an_unfit_machine_gets_one_line_with_the_remedy(small, tmp_path, knobs, saying):
    small.refuse(tmp_path / "run", saying=saying, device="cuda", prefix=emulated.prefix(**knobs))
    assert not (tmp_path / "run").exists()


def test_auto_takes_the_cpu_only_where_there_is_no_card(small, tmp_path):
    log = small.train(tmp_path / "run", num_training_steps=1, prefix=emulated.prefix(visible="")).stderr
    assert "chose the CPU" in log and "no GPU is visible" in log and "in float32, on 1 x cpu" in log
    small.refuse(tmp_path / "other", saying=["--device auto", "too old"], prefix=emulated.prefix(driver=11040))


def test_the_plan_counts_whole_pages(small, tmp_path):
    """The tensors' own bytes would fit, but many are just over 1 MiB, and take 2."""
    options = {"max_length": 2800, "layout": "stream", "batch_size": 4, "total_batch_size": 4}
    line = small.refuse(tmp_path, saying=["needs"], prefix=emulated.prefix(memory=289 << 20), **options)
    needed = float(re.search(r"needs ([\d.]+) MiB", line)[1])
    small.refuse(tmp_path, saying=["needs"], prefix=emulated.prefix(memory=int(256 + needed + 2) << 20), **options)


@pytest.mark.parametrize("setting", ["CUDA_VISIBLE_DEVICES=5,2", "CUDA_VISIBLE_DEVICES=$rank"])
def test_ranks_see_all_cards_or_one_each(setting):
    arguments = ["--self_test", "--self_test_only", "all-reduce", "--device", "cuda"]
    assert "passed on 2 x cuda" in run("lm-train", *arguments, ranks=2, prefix=on_each_rank(setting)).stdout


@pytest.mark.parametrize(("visible", "number", "gpu"), [(None, 2, 2), ("2,1", 1, 1), (None, 3, None), ("1", 1, None)])
def test_a_numbered_gpu_is_one_of_the_visible_ones(visible, number, gpu, tmp_path):
    arguments = ["--self_test", "--self_test_only", "allocate", "--device", f"cuda:{number}"]
    prefix = emulated.prefix(visible=visible, devices=3, trace=tmp_path / "trace")
    if gpu is None:
        refused("lm-train", *arguments, saying=[f"--device cuda:{number}", "CUDA_VISIBLE_DEVICES"], prefix=prefix)
    else:
        run("lm-train", *arguments, prefix=prefix)
        assert [e["gpu"] for e in emulated.read_trace(tmp_path / "trace") if e["event"] == "nccl"] == [gpu]


@pytest.mark.parametrize(("setting", "switch_sums"), [("", False), ("NCCL_NVLS_ENABLE=1", True)])
def test_nccl_repeats_its_bits_and_takes_its_buffers_early_unless_told_otherwise(setting, switch_sums, tmp_path):
    prefix = [*emulated.prefix(trace=tmp_path / "trace"), "env", "-u", "NCCL_NVLS_ENABLE", *setting.split()]
    run("lm-train", "--self_test", "--self_test_only", "allocate", "--device", "cuda", prefix=prefix)
    (start,) = [e for e in emulated.read_trace(tmp_path / "trace") if e["event"] == "nccl"]
    assert (start["switch_sums"], start["late_buffers"]) == (switch_sums, False)


def test_nccl_s_failure_to_connect_is_one_line_with_the_usual_causes():
    result = run("lm-train", "--self_test", "--device", "cuda", prefix=emulated.prefix(outage="route"), status=1)
    assert re.search(r"error: .*cannot connect: no route to host.*NCCL_SOCKET_IFNAME", result.stderr)


@pytest.mark.parametrize(
    ("setting", "saying"),
    [
        ("CUDA_VISIBLE_DEVICES=3", ["ranks 0 and 1 would share a GPU", "one rank for each GPU"]),
        ("LMSUITE_EMULATE_DEVICES=$((1 - rank))", ["rank 1, unlike others, has no GPU"]),
    ],
)
def test_too_few_cards_are_refused_even_under_auto(small, tmp_path, setting, saying):
    small.refuse(tmp_path / "run", saying=saying, ranks=2, prefix=on_each_rank(setting))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_card_that_fails_ends_the_job_and_spoils_nothing(small, tmp_path, ranks):
    options = {"num_training_steps": 8, "total_batch_size": 4, "max_length": 16, "save_every": 1}
    small.train(tmp_path / "sound", ranks=ranks, prefix=emulated.prefix(trace=tmp_path / "trace"), **options)
    events = emulated.read_trace(tmp_path / "trace", ranks - 1)
    in_all, in_steps = (sum(e["event"] == "launch" for e in part) for part in (events, traces.after_start(events)))
    failing = emulated.prefix(failing_launch=in_all - in_steps // 2, failing_rank=ranks - 1)
    words = command("lm-train", *small.arguments(tmp_path / "run", options), ranks=ranks, prefix=failing)
    result = subprocess.run(words, capture_output=True, text=True, env=ENVIRONMENT, timeout=200)
    assert result.returncode == 1 and "lm-train --self_test" in result.stderr and "diverged" not in result.stderr
    assert bool(re.search(r"rank 1 on \S+: cuda", result.stderr)) == (ranks == 2)
    assert 1 <= len(metrics(tmp_path / "run")) < 8
    small.train(tmp_path / "run", ranks=ranks, prefix=emulated.prefix(), **options)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "sound")


def test_ranks_that_were_given_different_devices_are_refused():
    script = 'exec "$@" --device "$([ "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}" = 0 ] && echo cpu || echo auto)"'
    prefix = [*emulated.prefix(), "sh", "-c", script, "sh"]
    refused("lm-train", "--self_test", saying=["rank 0", "same options"], ranks=2, prefix=prefix)


def test_the_checks_module_for_a_shared_card_wraps_the_real_one():
    """The stand-in for NCCL knows no hosts, so on one card the refusal is NCCL's, and no longer lm-train's."""
    arguments = ["--self_test", "--self_test_only", "all-reduce", "--device", "cuda"]

    def wrapped(devices):
        words = emulated.prefix(module=BUILD / "tests/gpu/shared-card.so", devices=devices)
        return [*words, f"LMSUITE_REAL_CUDA_MODULE={emulated.MODULE}"]

    assert "passed on 2 x cuda" in run("lm-train", *arguments, ranks=2, prefix=wrapped(2)).stdout
    result = subprocess.run(
        command("lm-train", *arguments, ranks=2, prefix=wrapped(1)), capture_output=True, text=True, env=ENVIRONMENT
    )
    assert "Duplicate GPU" in result.stderr
