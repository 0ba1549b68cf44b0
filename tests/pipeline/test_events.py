"""lm-train's event files, as TensorBoard's own reader sees them."""

import errno
import json
import os
import random
import shutil

import numpy as np
from support.file_faults import with_file_fault
from support.programs import FULL
from support.results import saved_settings
from support.small_run import folder_bytes, metrics
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data
from tensorboard.util.tensor_util import make_ndarray


def reader(save_dir):
    return EventAccumulator(str(save_dir / "tensorboard"), size_guidance={"tensors": 0}).Reload()


def series(events, tag):
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def check_scalars(events, save_dir):
    """Also record by record, as a reader that knows of no restarts takes them."""
    lines, files = lines_of(save_dir / "metrics.jsonl"), sorted((save_dir / "tensorboard").iterdir())
    records = [event for path in files for event in LegacyEventFileLoader(str(path)).Load()]
    keys = {key for line in lines for key in line} - {"update_step", "val_data_hash", "layout", "max_length"}
    assert keys == events.PluginTagToContent("scalars").keys() and {"loss", "eval_loss"} <= keys
    for key in keys:
        expected = [(line["update_step"], float(np.float32(line[key]))) for line in lines if key in line]
        assert series(events, key) == expected, key
        assert [(e.step, v.simple_value) for e in records for v in e.summary.value if v.tag == key] == expected, key


def evaluated(small):
    return {"val_data_path": small.validation, "eval_max_tokens": 60, "eval_every": 3, "save_every": 6}


def test_scalars_samples_and_settings(small, tmp_path):
    save_dir, prompt = tmp_path / "it's $a run", "<b>é</b>\n\n# *the*"
    labels = {"wandb_project_name": "c4; `x`", "model_name": "tiny", "tags": "a,b"}
    small.train(save_dir, ranks=2, prompt=prompt, eval_at_begining=True, **evaluated(small), **labels)
    events = reader(save_dir)
    check_scalars(events, save_dir)

    scored = [(step, json.loads(text)["val_data_hash"]) for step, text in series(events, "eval_data")]
    assert scored == [(step, saved_settings(save_dir)["val_data_hash"]) for step in range(0, 13, 3)]
    ((_, settings),) = series(events, "settings")
    assert json.loads(settings) == saved_settings(save_dir)
    content = events.SummaryMetadata(SESSION_START_INFO_TAG).plugin_data.content
    options = parse_session_start_info_plugin_data(content).hparams
    assert {name: options[name].string_value for name in labels} == labels
    assert options["lr"].number_value == 3e-3 and options["shuffle"].bool_value

    samples = lines_of(save_dir / "samples.jsonl")
    assert [(line["update_step"], line["prompt"]) for line in samples] == [(6, prompt), (12, prompt)]
    assert [step for step, _ in series(events, "samples")] == [6, 12]
    shown = markdown_to_safe_html(series(events, "samples")[0][1])
    assert shown.startswith("<pre><code>&lt;b&gt;é&lt;/b&gt;\n\n# *the*") and shown.count("<pre>") == 1


def test_a_reader_that_saw_undone_updates_forgets_them(small, tmp_path):
    small.train(tmp_path, prompt="the", **evaluated(small))
    watching = reader(tmp_path)
    for _ in range(2):  # the second time, a whole file is undone
        shutil.rmtree(tmp_path / "model_12")
        small.train(tmp_path, prompt="the", **evaluated(small))
        check_scalars(watching.Reload(), tmp_path)
    check_scalars(reader(tmp_path), tmp_path)
    assert [step for step, _ in series(reader(tmp_path), "samples")] == [6, 12]
    assert [line["update_step"] for line in lines_of(tmp_path / "samples.jsonl")] == [6, 12]


def test_a_file_that_a_kill_cut_anywhere_is_mended(small, tmp_path):
    start, draw = tmp_path / "start", random.Random(1)
    small.train(start, stop_after=6, status=75, **evaluated(small))
    small.train(start, **evaluated(small))
    shutil.rmtree(start / "model_12")
    size = max((start / "tensorboard").iterdir()).stat().st_size
    for kept in [5, size - 1, *draw.sample(range(size), 40 if FULL else 2)]:
        save_dir = shutil.copytree(start, tmp_path / str(kept), dirs_exist_ok=True)
        newest = max((save_dir / "tensorboard").iterdir())
        os.truncate(newest, kept)
        os.truncate(newest, kept + draw.choice([0, 9000]))  # a crashed node can leave zeros
        small.train(save_dir, **evaluated(small))
        check_scalars(reader(save_dir), save_dir)


def test_a_failure_to_write_events_costs_one_warning_and_not_the_run(small, tmp_path):
    options, calm = evaluated(small) | {"num_training_steps": 4, "save_every": 2}, tmp_path / "calm"
    small.train(calm, **options)
    faults = [("mkdir", 1), ("create", 2), ("write", 2), ("sync", 1), ("close", 1), ("truncate", 1), ("a file", 0)]
    for call, occurrence in faults:
        save_dir = shutil.copytree(calm, tmp_path / call)
        shutil.rmtree(save_dir / "model_4")
        if call == "a file":
            shutil.rmtree(save_dir / "tensorboard")
            (save_dir / "tensorboard").write_text("notes")
        fault = {"calls": call, "occurrence": occurrence, "action": "fail", "amount": errno.EDQUOT}
        log = small.train(save_dir, prefix=with_file_fault(place="/tensorboard", **fault), **options).stderr
        assert log.count("warning: the run goes on without TensorBoard") == 1 and ".claim" not in log, (call, log)
        assert folder_bytes(save_dir / "model_4") == folder_bytes(calm / "model_4")
        assert metrics(save_dir) == metrics(calm)
    shutil.rmtree(tmp_path / "write/model_4")
    small.train(tmp_path / "write", **options)
    check_scalars(reader(tmp_path / "write"), tmp_path / "write")


def test_a_run_from_nothing_keeps_the_old_events_apart(small, tmp_path):
    small.train(tmp_path, num_training_steps=3, **evaluated(small))
    shutil.rmtree(tmp_path / "model_3")
    small.train(tmp_path, num_training_steps=4, **evaluated(small))
    check_scalars(reader(tmp_path), tmp_path)
    assert len(list((tmp_path / "tensorboard.replaced").iterdir())) == 1
