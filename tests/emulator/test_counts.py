"""Upper bounds on the launches, memory traffic and matmul shapes of an AdamW step in bf16.

No bound names a kernel, so kernels may be renamed, fused or split. A matmul, a copy and a fill each count as one
launch. The least that a step could take, with plain matmuls and one kernel wherever there is work between two of them,
is 20 launches for a layer, 5 for a micro-batch, 4 for a chunk of logits and 4 for the step. Ours has these too:

- In a layer: RoPE, attention's second backward kernel, and the sums of the two norm weights' gradients.
- In a micro-batch: the sum of the final norm weight's gradient, and two launches for the sum of the losses.
- In a step: the gradient norm's stages, with the embedding apart so that the rest is summed during its all-reduce, the
  zeroing of the totals, and the copy of Adam's table. Each further 56 tensors add two launches.

RoPE and the second backward kernel read their operands again, which by count puts the bytes 5% above the least at
llama_60m and 7% at llama_1b. They stay because several blocks read each key, so that none can rotate it in place, and
because a single backward kernel would need atomic sums.
"""

import json

import pytest
from support import emulated, traces
from support.planted_faults import planted
from support.programs import ROOT, run
from support.results import saved_settings, update_metrics
from support.small_run import CONFIG

LAYERS, HIDDEN, HEADS, INNER, VOCABULARY = 2, 64, 2, 128, 320
SHAPE = {
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "intermediate_size": INNER,
    "vocab_size": VOCABULARY,
}
PARAMETERS = LAYERS * (4 * HIDDEN * HIDDEN + 3 * HIDDEN * INNER + 2 * HIDDEN) + 2 * VOCABULARY * HIDDEN + HIDDEN

# These are the launches for a layer (12 are matmuls), for a micro-batch with one chunk of logits, and for a step.
A_LAYER, A_MICRO_BATCH, A_STEP = 24, 8 + 4, 9
QK_NORM = 2  # more for a layer
SPARE_LAUNCHES = 4  # each of the three may grow by this, so that a kernel can be split in two

# These are the bytes that our kernels touch for a position, where a launch counts what it reads and writes once.
ROW, NORMS = 2 * HIDDEN, 2 * LAYERS + 1
A_POSITION = {
    "RMSNorm": NORMS * (7 * ROW + 8) - 2 * ROW,  # the first has no branch and no sum
    "RoPE": LAYERS * (2 * ROW + 4),
    "attention": LAYERS * (16 * ROW + 20 * HEADS),
    "SwiGLU": LAYERS * 8 * 2 * INNER,
    "loss": 2 * VOCABULARY + 12,
    "embedding": 5 * ROW + 8,  # if no two positions have the same token
}
A_PARAMETER = 4 + 18  # for the gradient norm and for Adam
SPARE_BYTES = 1.15


def traced(small, folder, layers=LAYERS, fault=None, model=None, **options):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | SHAPE | {"num_hidden_layers": layers} | (model or {})))
    knobs = {"trace": folder / "trace", "streams": "early"}
    prefix = planted(fault, **knobs) if fault else emulated.prefix(**knobs)
    small.train(folder / "run", model_config=folder / "config.json", prefix=prefix, **options)
    return emulated.read_trace(folder / "trace")


def a_step(small, folder, rows=2, micro_batches=1, **options):
    options |= {"layout": "stream", "max_length": 32, "batch_size": rows, "total_batch_size": rows * micro_batches}
    (step,) = traces.steps(traced(small, folder, num_training_steps=2, **options))
    return step


def most_launches(layers, micro_batches):
    a_pass = layers * (A_LAYER + SPARE_LAUNCHES) + A_MICRO_BATCH + SPARE_LAUNCHES
    return micro_batches * a_pass + A_STEP + SPARE_LAUNCHES


def bytes_in(events):
    return sum(event["bytes"] for event in events if event["event"] == "ran")


def bytes_a_position(small, folder, **options):
    """The two steps differ by two rows of 32 positions."""
    short, long = (a_step(small, folder / str(rows), rows, **options) for rows in (2, 4))
    return (bytes_in(long) - bytes_in(short)) / 64


@pytest.mark.parametrize(("layers", "micro_batches"), [(1, 1), (4, 1), (1, 3)])
def test_a_step_has_at_most_the_documented_launches(small, tmp_path, layers, micro_batches):
    step = a_step(small, tmp_path, layers=layers, micro_batches=micro_batches)
    assert layers * micro_batches <= traces.launches(step) <= most_launches(layers, micro_batches)


@pytest.mark.parametrize("family", ["qwen3", "olmo2"])
def test_qk_norm_takes_no_launch_for_each_head(small, tmp_path, family):
    model = {"model_type": family, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 32}
    step = a_step(small, tmp_path, model=model)
    assert LAYERS <= traces.launches(step) <= most_launches(LAYERS, 1) + LAYERS * QK_NORM


def test_the_passes_touch_at_most_the_documented_bytes(small, tmp_path):
    assert 0 < bytes_a_position(small, tmp_path) <= SPARE_BYTES * sum(A_POSITION.values())


def test_the_optimizer_touches_at_most_the_documented_bytes(small, tmp_path):
    """The step has only two positions, so nearly all of its bytes are the parameters'."""
    options = {"layout": "stream", "max_length": 2, "batch_size": 1, "total_batch_size": 1, "num_training_steps": 2}
    (step,) = traces.steps(traced(small, tmp_path, **options))
    assert 4 * PARAMETERS <= bytes_in(step) <= SPARE_BYTES * A_PARAMETER * PARAMETERS
    zeroed = sum(event["bytes"] for event in step if event["event"] == "fill")
    assert zeroed <= SPARE_BYTES * 4 * VOCABULARY * HIDDEN, "only the embedding's gradient needs zeros"


def test_a_wasteful_kernel_breaks_the_bounds(small, tmp_path):
    step = a_step(small, tmp_path / "launches", fault="swiglu_launches_for_each_row")
    assert traces.launches(step) > most_launches(LAYERS, 1)
    touched = bytes_a_position(small, tmp_path, fault="swiglu_backward_runs_3_times")
    assert touched > SPARE_BYTES * sum(A_POSITION.values())


def test_ragged_batches_give_few_shapes_and_each_is_asked_for_once(small, tmp_path):
    options = {"num_training_steps": 8, "total_batch_size": 9, "batch_size": 9, "max_length": 24}
    events = traces.after_start(traced(small, tmp_path, **options))
    matmuls = [event for event in events if event["event"] == "matmul"]
    rows = [e["n"] for e in matmuls if (e["m"], e["k"]) == (VOCABULARY, HIDDEN)]  # of the logits, one matmul a step
    real = update_metrics(tmp_path / "run")[-1]["tokens_seen"] - 8 * 9  # a row's last token is no position
    assert len(rows) == 8 and 1 < len(set(rows)) < 8 and real <= sum(rows) <= real * 17 / 16
    assert all(count % (1 << (count // 16).bit_length() - 1) == 0 for count in rows)
    sizes = {event[side] for event in matmuls for side in "mnk"}
    assert sizes <= {*rows, HIDDEN, 3 * HIDDEN, INNER, 2 * INNER, VOCABULARY}
    assert 0 < sum(event["event"] == "heuristic" for event in events) <= 15 * len(set(rows))


def plan(*arguments):
    return json.loads(run("lm-train", "--plan", "--json", "--device=cuda", *arguments).stdout)


def llama(size):
    return f"--model_config={ROOT}/configs/llama_{size}.json", "--max_length=256"


def test_a_small_model_s_default_micro_batch_is_larger():
    for size, tokens in {"9m": 65536, "60m": 65536, "130m": 16384, "1b": 16384}.items():
        assert plan(*llama(size))["batch_size"] * 256 == tokens, size


@pytest.mark.parametrize("update", [(), ("--total_batch_size=512",)])
def test_the_default_micro_batch_grows_only_as_far_as_it_fits(update):
    for memory, tokens, fits in (("24G", 65536, True), ("8G", 32768, True), ("6G", 16384, True), ("2G", 16384, False)):
        found = plan(*llama("60m"), *update, f"--device_memory={memory}")
        assert (found["batch_size"] * 256, found["fits"]) == (tokens, fits), memory


def test_a_resumed_run_keeps_its_default_micro_batch_while_that_fits(small, tmp_path):
    """The rows are short, so only the memory is that of long ones."""
    options = {"max_length": 16384, "total_batch_size": 3, "batch_size": None, "num_training_steps": 4}

    def just_enough(rows):
        found = plan(*small.arguments(None, options | {"batch_size": rows, "device_memory": 1 << 32}))
        return (1 << 32) - found["available_memory"] + found["memory"]["total"]

    for update, (memory, rows) in enumerate([(just_enough(2), 2), (just_enough(3), 2), (just_enough(1), 1)], 1):
        stretch = options | {"device_memory": memory, "stop_after": update}
        planned = plan(*small.arguments(tmp_path / "run", stretch))
        small.train(tmp_path / "run", status=75, prefix=emulated.prefix(races="ignore"), **stretch)
        assert saved_settings(tmp_path / "run")["options"]["batch_size"] == planned["batch_size"] == rows
    assert plan(*small.arguments(None, options | {"device_memory": just_enough(3)}))["batch_size"] == 3
