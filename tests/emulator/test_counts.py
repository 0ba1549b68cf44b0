"""The launches, passes over memory and product shapes of an AdamW update in bf16, as docs/gpu.md gives them."""

import json
from collections import Counter

import pytest
from support import emulated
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

NORM = Counter(rmsnorm=1, rmsnorm_backward=1, gain_gradient=1)
SUM = Counter(partial_sums=1, totals=1)
ATTENTION = Counter(rope=1, flash_forward=1, flash_d_query=1, flash_d_key=1)
A_LAYER = Counter(product=12, swiglu=1, swiglu_backward=1) + NORM + NORM + ATTENTION
A_CHUNK = Counter(product=3, cross_entropy=1)
A_MICRO_BATCH = Counter(copy=1, embed=1, embed_backward=1) + NORM + SUM
AN_UPDATE = Counter(fill=2, copy=2, adam=1) + SUM + SUM


def traced(small, folder, **options):
    (folder / "config.json").write_text(json.dumps(CONFIG | SHAPE))
    prefix = emulated.prefix(trace=folder / "trace", streams="early")
    small.train(folder / "run", model_config=folder / "config.json", prefix=prefix, **options)
    return emulated.read_trace(folder / "trace")


def kernel_of(event):
    return event["name"].split("<")[0].removesuffix("_kernel")


def split_after(kernel, events):
    """The runs of events that end when `kernel` has run, and the rest."""
    parts = [[]]
    for event in events:
        parts[-1].append(event)
        if event["event"] == "ran" and kernel_of(event) == kernel:
            parts.append([])
    return parts


def work_in(events):
    kinds = ("launch", "product", "copy", "fill")
    return Counter(kernel_of(e) if e["event"] == "launch" else e["event"] for e in events if e["event"] in kinds)


def bytes_in(events):
    """For each kernel. Bytes that a launch both reads and writes count once."""
    touched = Counter()
    for event in events:
        if event["event"] == "ran":
            touched[kernel_of(event)] += event["bytes"]
    return touched


def test_an_update_has_the_documented_launches_and_passes(small, tmp_path):
    options = {"layout": "stream", "max_length": 32, "total_batch_size": 5, "batch_size": 3}
    update = split_after("adam", traced(small, tmp_path, num_training_steps=2, **options))[1]
    a_pass = sum([A_LAYER] * LAYERS, A_CHUNK + A_MICRO_BATCH)
    assert work_in(update) == a_pass + a_pass + AN_UPDATE
    assert [part.total() for part in (A_LAYER, A_CHUNK, A_MICRO_BATCH, AN_UPDATE)] == [24, 4, 8, 9]

    # The micro-batches have three rows and two, so they differ by the bytes of 32 positions.
    longer, shorter, end = map(bytes_in, split_after("embed_backward", update))
    row, norms = 2 * HIDDEN, 2 * LAYERS + 1
    a_position = {
        "rmsnorm": norms * (4 * row + 4) - 2 * row,  # the first has no branch and no sum
        "rmsnorm_backward": norms * (3 * row + 4),
        "gain_gradient": 0,
        "rope": LAYERS * (2 * row + 4),
        "flash_forward": LAYERS * (4 * row + 4 * HEADS + 4 / 32),
        "flash_d_query": LAYERS * (6 * row + 8 * HEADS + 4 / 32),
        "flash_d_key": LAYERS * (6 * row + 8 * HEADS + 4 / 32),
        "swiglu": LAYERS * 3 * 2 * INNER,
        "swiglu_backward": LAYERS * 5 * 2 * INNER,
        "cross_entropy": 2 * VOCABULARY + 8,
        "partial_sums": 4,
    }
    assert {kernel: (longer[kernel] - shorter[kernel]) / 32 for kernel in a_position} == a_position
    assert {kernel: end[kernel] // PARAMETERS for kernel in end} == {"partial_sums": 4, "totals": 0, "adam": 18}
    assert max(event["bytes"] for event in update if event["event"] == "fill") == 4 * VOCABULARY * HIDDEN


def test_ragged_batches_give_few_shapes_and_each_is_asked_for_once(small, tmp_path):
    events = traced(small, tmp_path, num_training_steps=8, total_batch_size=9, batch_size=9, max_length=24)
    rows = [e["grid"][0] for e in events if e["event"] == "launch" and kernel_of(e) == "cross_entropy"]
    real = update_metrics(tmp_path / "run")[-1]["tokens_seen"] - 8 * 9  # a row's last token is no position
    assert len(rows) == 8 and 1 < len(set(rows)) < 8 and real < sum(rows) <= real * 17 / 16
    assert all(count % (1 << (count // 16).bit_length() - 1) == 0 for count in rows)
    shapes = {(e["m"], e["n"], e["k"]) for e in events if e["event"] == "product"}
    assert {size for shape in shapes for size in shape} <= {*rows, HIDDEN, 3 * HIDDEN, INNER, 2 * INNER, VOCABULARY}
    assert sum(event["event"] == "heuristic" for event in events) == 15 * len(set(rows))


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
