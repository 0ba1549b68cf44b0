"""What an update asks of the device, read from the emulator's trace."""

import json
from collections import Counter

import pytest
from support import emulated, traces
from support.programs import ROOT, run
from support.results import update_metrics
from support.small_run import CONFIG, metrics

UNITS = CONFIG["num_hidden_layers"] + 2


def whole_trace(small, folder, updates, ranks=1, **options):
    trace = folder / f"trace-{updates}"
    prefix = emulated.prefix(trace=trace)
    options = {"total_batch_size": 5 * ranks, "batch_size": 2, "max_length": 16} | options
    small.train(folder / f"run-{updates}", ranks=ranks, num_training_steps=updates, prefix=prefix, **options)
    return emulated.read_trace(trace, ranks - 1)


def traced(*arguments, **options):
    return traces.after_start(whole_trace(*arguments, **options))


def count(events):
    """Whether closing NCCL has anything to wait for depends on how far the other rank has come."""
    return Counter(event["event"] for event in events if event.get("call") != "ncclCommDestroy")


@pytest.mark.parametrize(("dtype", "ranks"), [("bfloat16", 1), ("float16", 2)])
def test_an_update_waits_at_most_once_and_allocates_nothing(small, tmp_path, dtype, ranks):
    short, long = (whole_trace(small, tmp_path, updates, ranks, dtype=dtype, loss_scale=8) for updates in (2, 5))
    added = count(long) - count(short)
    assert added["launch"] > 0 and added["wait"] <= 3
    assert (added["allocate"], added["free"], added["stream"]) == (0, 0, 0)
    assert (added["collective"] > 0) == (ranks > 1)
    assert added["collective"] <= 3 * UNITS, "once an update, not once a micro-batch"
    copies = [event for event in long if event["event"] == "copy"]
    assert copies and "pageable" not in {event[end] for event in copies for end in ("from", "to")}


def test_gradients_travel_on_a_second_stream_during_backward(small, tmp_path):
    events = traced(small, tmp_path, 1, ranks=2)
    computing = {event["stream"] for event in events if event["event"] in ("launch", "matmul")}
    sums = [index for index, event in enumerate(events) if event["event"] == "collective"]
    assert 2 <= len(sums) <= UNITS and not computing & {events[index]["stream"] for index in sums}
    for earlier, later in zip(sums, sums[1:], strict=False):
        between = events[earlier + 1 : later]
        assert traces.launches(between) > 0 and count(between)["wait"] == 0
        assert not [event for event in between if event["event"] == "order" and event["stream"] in computing]


def test_every_config_s_head_size_runs_on_tensor_cores(small, tmp_path):
    """A head of 258 is too wide for them, so the kernels that it alone launches are the slow path's."""
    configs = [json.loads(path.read_text()) for path in (ROOT / "configs").glob("*.json")]
    sizes = {config["hidden_size"] // config["num_attention_heads"] for config in configs}
    assert sizes >= {32, 48, 52, 64, 80, 128}
    kernels = {}
    for size in sizes | {258}:
        (folder := tmp_path / str(size)).mkdir()
        shape = {"head_dim": size, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
        (folder / "config.json").write_text(json.dumps(CONFIG | shape))
        events = traced(small, folder, 1, model_config=folder / "config.json", total_batch_size=1)
        kernels[size] = {event["name"].split("<")[0] for event in events if event["event"] == "launch"}
    slow = kernels[258] - kernels[64]
    assert slow and {size: kernels[size] & slow for size in sizes} == {size: set() for size in sizes}


def test_tf32_is_used_only_on_request_and_binds_a_resume(small, tmp_path):
    for tf32 in (False, True):
        (folder := tmp_path / str(tf32)).mkdir()
        events = traced(small, folder, 1, dtype="float32", tf32=tf32)
        assert {event["tf32"] for event in events if event["event"] == "matmul"} == {tf32}
    options = {"total_batch_size": 5, "max_length": 16, "num_training_steps": 1, "prefix": emulated.prefix()}
    small.refuse(folder / "run-1", saying=["--tf32 true"], **options)


def test_matmuls_have_whole_cache_lines_in_the_padded_widths(small, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": 64, "num_attention_heads": 2}))
    events = traced(small, tmp_path, 1, model_config=tmp_path / "config.json")
    assert {stride % 64 for event in events if event["event"] == "matmul" for stride in event["leading"]} == {0}


def test_auto_takes_the_card_in_bf16_and_gives_no_mfu_for_an_unknown_one(small, tmp_path):
    log = small.train(tmp_path, num_training_steps=2, prefix=emulated.prefix()).stderr
    assert "in bfloat16, on 1 x cuda (emulator on the CPU, not a GPU" in log and "MFU is not available" in log
    for line in update_metrics(tmp_path):
        assert "mfu" not in line and line["throughput_tokens"] > 0
        assert 32 << 20 < line["max_memory"] < 36 << 20, "the workspace and the tensors, not the process"


def test_a_run_moves_between_devices_and_lm_eval_agrees_on_both(small, tmp_path):
    options = {"num_training_steps": 6, "total_batch_size": 4}
    small.train(tmp_path / "cpu", dtype="bfloat16", **options)
    small.train(tmp_path / "moved", stop_after=2, status=75, prefix=emulated.prefix(), **options)
    on_cpu = small.train(tmp_path / "moved", stop_after=4, status=75, device="cpu", **options)
    assert "in bfloat16, on 1 x cpu" in on_cpu.stderr
    small.train(tmp_path / "moved", prefix=emulated.prefix(order="reverse"), **options)
    losses = [[line["loss"] for line in metrics(tmp_path / name)] for name in ("moved", "cpu")]
    assert losses[0] == pytest.approx(losses[1], abs=3e-3)

    arguments = ["--checkpoint", tmp_path / "moved", "--data_path", small.validation, "--max_length", 48, "--json"]
    for dtype, tolerance in (("float32", 1e-5), ("bfloat16", 1e-3)):
        on_cpu = json.loads(run("lm-eval", *arguments, "--dtype", dtype).stdout)
        on_cuda = run("lm-eval", *arguments, "--dtype", dtype, "--device", "cuda", ranks=2, prefix=emulated.prefix())
        assert json.loads(on_cuda.stdout)["loss"] == pytest.approx(on_cpu["loss"], abs=tolerance)
        assert json.loads(on_cuda.stdout)["tokens"] == on_cpu["tokens"]


def test_an_fp16_overflow_on_the_card_is_skipped_as_on_the_cpu(small, tmp_path):
    options = {"dtype": "float16", "loss_scale": 2**24, "num_training_steps": 10, "total_batch_size": 3, "ranks": 2}
    small.train(tmp_path / "cpu", **options)
    small.train(tmp_path / "cuda", prefix=emulated.prefix(), **options)
    on_cpu, on_cuda = metrics(tmp_path / "cpu"), metrics(tmp_path / "cuda")
    assert 2 <= on_cuda[-1]["skipped_updates"] < 10
    assert [line["skipped_updates"] for line in on_cuda] == [line["skipped_updates"] for line in on_cpu]
    assert [line["loss"] for line in on_cuda] == pytest.approx([line["loss"] for line in on_cpu], abs=1e-3)
