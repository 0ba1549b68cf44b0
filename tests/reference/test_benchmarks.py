"""The benchmarks run on the CPU with a tiny model, and the GPU's judges its figures. Nothing is timed."""

import gzip
import json
import math
import os
import re
import subprocess
import sys

import pytest
from bench import gpu_methods, gpu_profile, gpu_resume, gpu_runs, gpu_speed, optimizer_speed
from bench.common import model_flops
from bench.gpu_speed import COMPILED, EAGER, OURS, STRONGEST, Run, RunFailed
from bench.report import RELATIONS, Target, report, take_turns
from support.methods import registered
from support.programs import BUILD, ROOT, full_only

H100 = "NVIDIA H100 80GB HBM3, 79 GiB"
TINY = {
    "hidden_size": 32,
    "intermediate_size": 45,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.4,  # at the usual 0.02, a wrong mask or target hardly moves the loss
}


def bench(c4, shared, folder, *options, kind=()):
    config = folder / "tiny model.json"
    config.write_text(json.dumps(json.loads((ROOT / "configs/llama_60m.json").read_text()) | TINY))
    data = [c4, shared / "tokenizers/t5"]
    sizes = ["--max_length=32", "--total_batch_size=4", *([] if kind else ["--batch_size=2"])]
    sizes += [] if "scaling" in kind else ["--threads=1"]
    environment = {**os.environ, "LMSUITE_BUILD": str(BUILD), "LMSUITE_PYTHON": sys.executable}
    arguments = [ROOT / "scripts/bench.sh", *kind, *data, "--model_config", config, *sizes, *options]
    result = subprocess.run(arguments, capture_output=True, text=True, env=environment, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_cpu_benchmark(shared, tmp_path):
    output = bench(shared / "data/c4", shared, tmp_path, "--rounds=1", "--updates=1", "--layouts=pad", "--peers=eager")
    assert "speed, lm-train / eager" in output


@full_only
def test_the_cpu_benchmark_with_the_compiled_peer(shared, tmp_path):
    output = bench(shared / "data/c4", shared, tmp_path, "--rounds=1", "--updates=1", "--peers=compiled")
    assert output.count("speed, lm-train / compiled") == 2


@full_only
def test_the_scaling_benchmark(shared, tmp_path):
    with gzip.open(next(shared.glob("data/c4/*train*.json.gz"))) as file:
        (tmp_path / "c4-train.json.gz").write_bytes(gzip.compress(b"".join(file.readlines(100_000))))
    small = ["--small_config", tmp_path / "tiny model.json", "--short_run=1"]
    output = bench(tmp_path, shared, tmp_path, "--rounds=1", "--updates=1", *small, kind=["scaling"])
    assert len(re.findall(r"target .*: (met|MISSED)$", output, re.MULTILINE)) == 9, output


def test_a_target_is_judged_by_the_median_and_nan_misses(capsys):
    report("title", [{"a": a, "b": math.nan} for a in (1, 1.9, 9)], dict.fromkeys("ab", Target("at least", 2)))
    assert capsys.readouterr().out.count("MISSED") == 2
    assert [Target(relation, 1).verdict(1).endswith("met") for relation in RELATIONS] == [True, True, False, False]


def test_each_side_goes_first_in_turn():
    order = []
    sides = {name: lambda name=name: order.append(name) or name.upper() for name in "abc"}
    assert all(list(take_turns(sides, index).values()) == list("ABC") for index in range(4))
    assert "".join(order) == "abcbcacababc"


def test_the_flops_of_llama_60m():
    config = json.loads((ROOT / "configs/llama_60m.json").read_text())
    assert model_flops(config, [1, 2]) == 3 * 6 * 41_732_096 + (1 + 3) * 12 * 8 * 512


@full_only
def test_the_evaluation_benchmark(shared, tmp_path):
    config = tmp_path / "tiny.json"
    config.write_text(json.dumps(json.loads((ROOT / "configs/llama_60m.json").read_text()) | TINY))
    environment = {**os.environ, "LMSUITE_BUILD": str(BUILD), "LMSUITE_PYTHON": sys.executable}
    options = ["--models", config, "--rounds=2", "--rows=2", "--new_tokens=4", "--threads=1"]
    output = subprocess.check_output([ROOT / "scripts/bench.sh", "eval", *options], text=True, env=environment)
    assert output.count("speed, lm-eval / transformers") == 3


@full_only
def test_the_tokenizing_benchmark(shared, tmp_path):
    with gzip.open(next(shared.glob("data/c4/*train*.json.gz"))) as file:
        (tmp_path / "few.json.gz").write_bytes(gzip.compress(b"".join(file.readlines(500_000))))
    environment = {**os.environ, "LMSUITE_BUILD": str(BUILD), "LMSUITE_PYTHON": sys.executable}
    tokenizers = [shared / "tokenizers" / name for name in ("t5", "gpt2")]
    options = ["--seconds=0", "--files", tmp_path / "few.json.gz", "--tokenizers", *tokenizers]
    output = subprocess.check_output([ROOT / "scripts/bench.sh", "tokenize", *options], text=True, env=environment)
    agreeing = re.findall(r"^\| \| (\D+) \d.* \| 0 \|$", output, re.MULTILINE)
    assert agreeing[:4] == ["SentencePiece", "Hugging Face", "tiktoken", "Hugging Face"], output
    assert len(re.findall(r"^\| (Parquet|Arrow).* \(target 1.*\(at most 10", output, re.MULTILINE)) == 5, output


@full_only
def test_the_saving_benchmark(shared, tmp_path):
    output = bench(shared / "data/c4", shared, tmp_path, "--rounds=1", kind=["saving"])
    assert re.search(r"in the background, over blocking .* target at most 0.2: ", output)


@full_only
def test_the_projection_benchmark(shared, tmp_path):
    output = bench(shared / "data/c4", shared, tmp_path, "--rounds=1", "--rank=16", kind=["projection"])
    # Four squares of 32 and three matrices of 45 by 32, which is padded to 48 by 32, become halves.
    saved = (4 * 32 * 16 + 3 * 48 * 32 - 2 * 45 * 16 - 16 * 48) / (4 * 32 * 32 + 3 * 45 * 32)
    assert f"bytes sent: {1 - saved:.3f}   target below 0.333: MISSED" in output


@full_only
def test_the_gpu_benchmark_rehearsed(shared, tmp_path):
    # With one document, every update has the same rows, so even this slow rate must lower the loss.
    with gzip.open(next(shared.glob("data/c4/*train*.json.gz"))) as file:
        (tmp_path / "c4-train.json.gz").write_bytes(gzip.compress(file.readline()))
    output = bench(tmp_path, shared, tmp_path, "--device=cpu")
    for peer in (EAGER, COMPILED, STRONGEST):
        assert re.search(rf"^lm-train / {peer} +\d+\.\d\d$", output, re.MULTILINE), output
    assert "Measured on the CPU, as a rehearsal" in output and "No target applies" in output


@full_only
def test_the_gpu_s_methods_rehearsed(shared):
    environment = {**os.environ, "LMSUITE_BUILD": str(BUILD), "LMSUITE_PYTHON": sys.executable}
    tiny = ["--device=cpu", "--updates=1", "--total_batch_size=1", "--max_length=8", "--no_of_decoder_layers=1"]
    result = subprocess.run([ROOT / "scripts/bench.sh", "methods", *tiny], capture_output=True, env=environment)
    output = result.stdout.decode()
    assert result.returncode == 0, output + result.stderr.decode()
    assert re.findall(r"^(\w+) +[\d,]+ +\d+\.\d{3} ", output, re.MULTILINE) == list(gpu_methods.all_methods())
    assert re.search(r"^galore .* \d+\.\d\d$", output, re.MULTILINE) and "as a rehearsal" in output


def test_every_registered_optimizer_is_timed_against_a_target():
    methods, targets = gpu_methods.all_methods(), {}
    for method in methods.values():
        options = json.loads(gpu_runs.output_of_lm_train(*method.arguments, "--print_options").stdout)
        targets[options.get("optimizer", "adamw")] = method.target
    assert next(iter(methods)) == "full_rank"
    assert targets == dict.fromkeys(registered("optimizer"), 0.95) | {"adamw": None, "muon": 0.9}


def test_an_optimizer_s_target_holds_on_an_h100_alone_and_nan_misses():
    verdicts = [gpu_methods.verdict(share, 0.95, H100).rpartition(" ")[2] for share in (0.95, 0.949, math.nan)]
    assert verdicts == ["met", "MISSED", "MISSED"]
    assert gpu_methods.verdict(0.5, 0.95, "NVIDIA GH200 480GB") == gpu_methods.verdict(0.5, None, H100) == ""


def test_a_refresh_and_the_step_after_it_are_not_timed():
    rates = [1, 50, 2, 3, 200]
    lines = [{"tokens_seen": 100 * (i + 1), "throughput_tokens": x, "mfu": x / 1000} for i, x in enumerate(rates)]
    lines[2]["refresh_seconds"] = 49
    run = gpu_runs.FirstUpdates(lines, H100)
    assert (run.token_rate(1), run.mfu(1)) == pytest.approx((80, 0.08))


def test_a_profile_counts_each_nanosecond_of_whole_steps_once():
    """The step lasts from 6 to 34, and has a download of its own at 10."""
    trace = """0 5 _Z11fill_kernelIfEv
        5 6 download
        20 30 nvjet_sm90_tst_128x256
        6 7 _ZN41_GLOBAL__N__0a1b2c3d_9_lookup_cu_4e5f6a7b6lookupIfEEvPT_
        10 11 download
        8 10 _Z14rmsnorm_kernelI13__nv_bfloat16Ev
        25 33 _ZL11adam_kernel10device_jobi
        33 34 download
        40 50 _Z6lookupIfEv
        50 5"""
    nanoseconds, launches = gpu_profile.profile(trace, 1, 27)
    expected = {"lookup": 1, "rmsnorm": 2, gpu_profile.MATMULS: 10, "adam": 3, "download": 2, gpu_profile.IDLE: 10}
    assert nanoseconds == expected and launches.total() == 6
    for too_short in (trace, ""):
        with pytest.raises(RunFailed):
            gpu_profile.profile(too_short, 2, 27)


@pytest.mark.parametrize("damaged", ["metrics.jsonl", "model_6/weights", "model_6/added"])
def test_a_resume_that_ends_differently_fails(damaged, tmp_path):
    for name in ("straight", "resumed"):
        (tmp_path / name / "model_6").mkdir(parents=True)
        (tmp_path / name / "model_6/weights").write_text("1.5")
        lines = [json.dumps({"update_step": step, "loss": 1.5}) for step in range(1, 7)]
        (tmp_path / name / "metrics.jsonl").write_text("\n".join(lines))
    assert gpu_resume.check_same_ending(tmp_path / "straight", tmp_path / "resumed") == 3
    path = tmp_path / "resumed" / damaged
    path.write_text(path.read_text().replace("1.5", "1.6", 1) if path.exists() else "")
    with pytest.raises(RunFailed, match="differ"):
        gpu_resume.check_same_ending(tmp_path / "straight", tmp_path / "resumed")


@pytest.mark.parametrize(
    ("losses", "faults"), [([9.01, 8], 0), ([9.1, 8], 1), ([9, 9], 1), ([9, math.nan, 8], 1), ([math.nan, 8], 2)]
)
def test_other_work_is_a_fault(losses, faults):
    runs = {OURS["pad"]: Run("pad", 1, [5, 4]), OURS["stream"]: Run("stream", 1, [9, 7])}
    assert len(list(gpu_speed.loss_faults(runs | {STRONGEST: Run("stream", 1, losses)}))) == faults


def test_targets_hold_on_an_h100_alone():
    assert gpu_runs.target_rate_for(H100, "llama_1b", 256, 512) == 75_000
    assert gpu_runs.target_rate_for(H100, "llama_1b", 2048, 64) is None
    for card in ("NVIDIA A100-SXM4-80GB", "NVIDIA H200", None):
        assert gpu_runs.target_rate_for(card, "llama_1b", 256, 512) is None


def test_the_strongest_peer_is_compared_in_its_own_layout():
    runs = {OURS["pad"]: Run("pad", 20, []), OURS["stream"]: Run("stream", 11, []), EAGER: Run("pad", 30, [])}
    runs[STRONGEST] = Run("stream", 10, [])
    assert gpu_speed.compare(runs, None, None) == gpu_speed.compare(runs, 20, 1.1) == []
    assert gpu_speed.compare(runs, 20, 1.2) == [f"missed the target for lm-train / {STRONGEST}"]
    assert len(gpu_speed.compare(runs | {OURS["pad"]: Run("pad", math.nan, [])}, 20, 1.2)) == 2


def test_only_a_lack_of_memory_halves_the_micro_batch():
    def side_that_fails_above_16(message):
        def side(batch_size):
            if batch_size > 16:
                raise RunFailed(message)

        return side

    assert gpu_speed.run_within_memory(side_that_fails_above_16("CUDA out of memory."), 64) == (None, 16)
    with pytest.raises(RunFailed):
        gpu_speed.run_within_memory(side_that_fails_above_16("an illegal memory access"), 64)


def test_the_optimizer_benchmark(tmp_path):
    config = tmp_path / "tiny.json"
    config.write_text(json.dumps(json.loads((ROOT / "configs/llama_60m.json").read_text()) | TINY | {"vocab_size": 64}))
    flags = {"model_config": config, "rank": 4, "threads": 1, "num_training_steps": optimizer_speed.GAP + 1}
    figures = {title: optimizer_speed.time_ours(flags | case) for title, case in optimizer_speed.all_cases().items()}
    targets = 2 * (4 * 32 * 32 + 3 * 32 * 45)
    assert figures["adamw"]["GB"] == pytest.approx(28e-9 * (targets + 2 * 64 * 32 + 5 * 32), rel=1e-5)
    assert figures["galore_adamw"]["GFLOP"] == pytest.approx(2 * 2e-9 * 4 * targets, rel=1e-5)
    assert figures["galore_adamw"]["refresh"] > 0 and figures["adamw"]["refresh"] == 0
