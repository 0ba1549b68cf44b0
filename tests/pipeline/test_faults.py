"""Kills, full disks and damaged files: no run is lost, and each ends with an undisturbed run's bytes and metrics.

A stage is one call on a file, and of a series of writes to one file, the first and the last. After a fault at a stage,
whatever is named model_<step> must have an undisturbed run's bytes, and the same command must end with that run's
checkpoints and metrics, and no leftovers.
"""

import errno
import json
import os
import random
import shutil
import signal
from itertools import takewhile

import pytest
from support.file_faults import CHANGES, NEEDING_SPACE
from support.methods import DROPOUT, options_of
from support.programs import FULL, refused, run
from support.results import checkpoint_weights
from support.sampling import in_turn, sample
from support.small_run import folder_bytes
from support.survival import Survivor, entries

SEED = 1
CHECKPOINTS = "/model_"

# 200 kills in all.
KILLS = 20 if FULL else 4
VICTIMS = [
    ("adamw", 1, {}),
    ("galore_adamw", 2, {"sharding": "full"}),
    ("relora", 1, {"dtype": "bfloat16", "master_weights": "false", "background_save": "false"}),
    ("spam_adamw", 1, {}),
    ("restart_sltrain", 1, {}),
    ("muon", 2, {"sharding": "optimizer"}),
    ("adam8bit", 1, {}),
    ("golore_adamw", 1, {}),
    ("apollo_adamw", 2, {"background_save": "false"}),
    ("loro_optimizer", 1, {"dtype": "float16"}),
]


def was_killed(status, ranks):
    """A launcher's status may also be that of the rank that was left alone."""
    return status == -signal.SIGKILL if ranks == 1 else status not in (0, 2, 75)


def evaluated(small, updates, **changes):
    evaluation = {"val_data_path": small.validation, "eval_max_tokens": 60, "eval_every": 3}
    return evaluation | {"num_training_steps": updates, "save_every": 2} | changes


@pytest.mark.parametrize(("method", "ranks", "changes"), VICTIMS if FULL else VICTIMS[:3])
def test_kills_at_random_moments(small, tmp_path, method, ranks, changes):
    """A timer is set at a random call on a file, or as the program loads, so most kills fall between calls."""
    options = options_of(method, tmp_path, **DROPOUT, **evaluated(small, 24, keep_checkpoints=2, **changes))
    victim, draw = Survivor(small, tmp_path, ranks, **options), random.Random(f"{SEED} {method}")
    calls = [victim.stages(CHANGES, rank)[-1].occurrence for rank in range(ranks)]
    victim.rewind()
    kills = saved = 0
    while kills < KILLS:
        rank = draw.randrange(ranks)
        occurrence, delay = draw.randrange(1, calls[rank] // 4), draw.randrange(5000)
        if draw.random() < 0.1:
            occurrence, delay = 0, draw.randrange(1000, 50_000)
        status, log = victim.suffer(calls=CHANGES, rank=rank, occurrence=occurrence, action="kill_later", amount=delay)
        assert "skipping" not in log and (saved == 0 or "from its beginning" not in log), log
        assert status == 0 or was_killed(status, ranks), log
        kills += status != 0
        saved = victim.check_sound(at_least=saved)
        if status == 0 or kills == KILLS:
            victim.train(victim.save_dir)
            records = ("metrics.jsonl.replaced", "tensorboard.replaced")
            victim.check_finished(beside=[name for name in entries(victim.save_dir) if name.startswith(records)])
            victim.rewind()
            saved = 0


@pytest.fixture(
    scope="module", params=[(1, 0), (2, 1), *[(2, 0)] * FULL], ids=lambda pair: f"rank_{pair[1]}_of_{pair[0]}"
)
def one_save(request, small, tmp_path_factory):
    """A run that resumes after update 2, saves update 4 and deletes the older checkpoint; and the rank to strike."""
    (ranks, rank), folder = request.param, tmp_path_factory.mktemp("one_save")
    options = options_of("adamw", folder, **evaluated(small, 4, keep_checkpoints=1))
    return Survivor(small, folder, ranks, **options).begin_after(2), rank


def chosen(stages, victim, every):
    """Two ranks take longer, and the first of them does what a lone one does."""
    return sample(stages if victim.ranks == 1 else stages[::3], every)


def test_a_kill_at_each_stage_of_a_start_a_save_and_a_deletion(one_save):
    """A kill before a sync or a close leaves the same files as one before the next call."""
    victim, rank = one_save
    stages = [stage for stage in victim.stages(CHANGES, rank) if stage.call not in ("sync", "close")]
    turning_points = [("rename", "model_4.partial"), ("rename", "model_2"), ("remove", "model_2.deleting/config.json")]
    decisive = [stage for stage in stages if stage[1:] in turning_points]
    assert len(decisive) == (3 if rank == 0 else 0) and len(stages) > 10
    for stage in sorted({*chosen(stages, victim, 13), *decisive}):
        victim.rewind()
        status, log = victim.suffer(calls=CHANGES, rank=rank, occurrence=stage.occurrence, action="kill")
        assert was_killed(status, victim.ranks), (stage, log)
        victim.check_sound(at_least=2)
        assert "skipping" not in victim.finish(), stage


def test_a_full_disk_at_each_write_sync_close_and_rename(one_save):
    """The failure lasts, or passes at once, which shows whether that very call is checked. test_events.py has the
    failures of event files, which end no run."""
    victim, rank = one_save
    stages = [stage for stage in victim.stages(NEEDING_SPACE, rank) if not stage.path.startswith("tensorboard")]
    published = next((stage.occurrence for stage in stages if stage[1:] == ("rename", "model_4.partial")), 10**9)
    firsts = {
        (stage.call, stage.path == "metrics.jsonl"): stage for stage in reversed(stages) if "claim" not in stage.path
    }
    assert rank or {(call, True) for call in ("write", "sync", "close")} | {("rename", False)} <= firsts.keys()
    recovered = set()
    for turn, stage in enumerate(sorted({*chosen(stages, victim, 23), *firsts.values()})):
        code, action = [errno.ENOSPC, errno.EDQUOT][turn % 2], "fail_from" if turn % 3 == 2 else "fail"
        victim.rewind()
        status, log = victim.suffer(
            calls=NEEDING_SPACE, rank=rank, occurrence=stage.occurrence, action=action, amount=code
        )
        if stage.occurrence <= published + 1:  # the rename, and the sync of its folder
            errors = [line for line in log.splitlines() if "error" in line]
            assert status == 1 and len(errors) == 1, (stage, log)
            assert str(victim.save_dir) in errors[0] and os.strerror(code) in errors[0] and ".." not in errors[0], log
            assert (victim.save_dir / "model_2").is_dir() and not (victim.save_dir / "model_4.partial").exists()
        else:
            is_harmless = "claim" in stage.path or stage[1:] == ("close", "metrics.jsonl")  # which is synced by then
            assert status == 0 and (is_harmless or "warning: model_2 is not deleted" in log), (stage, log)
        victim.check_sound(at_least=2)
        left = (*entries(victim.save_dir), (victim.save_dir / "metrics.jsonl").read_text().count('"'))
        if left not in recovered:
            recovered.add(left)
            victim.finish()


@pytest.fixture(
    scope="module", params=[(1, 0), (2, 1), *[(2, 0)] * FULL], ids=lambda pair: f"rank_{pair[1]}_of_{pair[0]}"
)
def background_save(request, small, tmp_path_factory):
    """The run resumes after step 2, saves step 4 in the background, and ends at step 6."""
    (ranks, rank), folder = request.param, tmp_path_factory.mktemp("background_save")
    options = options_of("adamw", folder, **evaluated(small, 6, keep_checkpoints=1, sharding="full"))
    return Survivor(small, folder, ranks, **options).begin_after(2), rank


def background_stages(victim, calls, rank, every):
    """Only calls on checkpoints count, since their order among the main thread's other calls is not fixed."""
    stages = list(takewhile(lambda stage: "model_6" not in stage.path, victim.stages(calls, rank, place=CHECKPOINTS)))
    stages = [stage for stage in stages if "model_3" not in stage.path]
    decisive = [stage for stage in stages if stage[1:] in [("rename", "model_4.partial"), ("rename", "model_2")]]
    assert len(decisive) == (2 if rank == 0 else 0) and len(stages) > 10
    return sorted({*chosen(stages, victim, every), *decisive})


def test_a_kill_at_each_stage_of_a_background_save(background_save):
    victim, rank = background_save
    for stage in background_stages(victim, "create write mkdir rename remove", rank, 17):
        victim.rewind()
        fault = {"calls": "create write mkdir rename remove", "place": CHECKPOINTS, "rank": rank, "action": "kill"}
        status, log = victim.suffer(occurrence=stage.occurrence, **fault)
        assert was_killed(status, victim.ranks), (stage, log)
        newest = victim.check_sound(at_least=2)
        log = victim.finish()
        assert "skipping" not in log and f"resuming from {victim.save_dir}/model_{newest}" in log, stage


def test_a_full_disk_at_each_stage_of_a_background_save(background_save):
    victim, rank = background_save
    for turn, stage in enumerate(background_stages(victim, NEEDING_SPACE, rank, 23)):
        victim.rewind()
        fault = {"calls": NEEDING_SPACE, "place": CHECKPOINTS, "rank": rank, "amount": errno.ENOSPC}
        status, log = victim.suffer(occurrence=stage.occurrence, action=["fail", "fail_from"][turn % 2], **fault)
        assert "written in the background" in log
        if stage.path.startswith("model_4"):
            (error,) = [line for line in log.splitlines() if "error" in line]
            assert status == 1 and f"{victim.save_dir}/model_4" in error and os.strerror(errno.ENOSPC) in error, log
            assert [name for name in entries(victim.save_dir) if name.startswith("model_")] == ["model_2"]
        else:
            assert "warning: model_2 is not deleted" in log and victim.check_sound() >= 4, log
    victim.finish()


FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "training_state.json"]
FILES += [f"{part}-{unit:05}.h5" for part in ("weights", "optimizer") for unit in range(3)]


def flip(path, draw):
    """In a JSON file a letter or digit, so that a value changes. unit/test_damage tries every byte."""
    content = bytearray(path.read_bytes())
    places = [at for at, byte in enumerate(content) if path.suffix == ".h5" or chr(byte).isalnum()]
    content[draw.choice(places)] ^= 1
    path.write_bytes(content)


def truncate(path, draw):
    os.truncate(path, draw.randrange(path.stat().st_size - 1))


@pytest.fixture(scope="module")
def three_checkpoints(small, tmp_path_factory):
    """By ranks: a run with the checkpoints 2, 4 and 6, of 8 updates."""

    def make(ranks):
        folder = tmp_path_factory.mktemp("damage")
        victim = Survivor(small, folder, ranks, **options_of("adamw", folder, **evaluated(small, 8)))
        victim.train(victim.start, stop_after=6, status=75)
        return victim

    return {ranks: make(ranks) for ranks in (1, 2)}


@pytest.mark.parametrize(
    ("name", "harm", "ranks"),
    [(name, harm, 1) for name, harm in in_turn(FILES, flip, truncate)]
    + [(name, flip, 2) for name in sample(FILES, 5, first=1)],
)
def test_a_damaged_file_costs_one_checkpoint_which_is_named_and_kept(three_checkpoints, name, harm, ranks):
    victim = three_checkpoints[ranks]
    victim.rewind()
    newest = victim.save_dir / "model_6"
    assert sorted(FILES) == sorted(os.listdir(newest))
    harm(newest / name, random.Random(f"{SEED} {name}"))
    damaged = folder_bytes(newest)
    log = victim.finish(beside=["model_6.replaced"])
    (skipped,) = [line for line in log.splitlines() if "skipping" in line]
    assert f"{newest / name}: " in skipped and f"resuming from {victim.save_dir}/model_4" in log
    assert folder_bytes(victim.save_dir / "model_6.replaced") == damaged


def test_a_state_that_has_lost_its_checksums_is_damaged(three_checkpoints):
    victim = three_checkpoints[1]
    victim.rewind()
    path = victim.save_dir / "model_6" / "training_state.json"
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if "checksum" not in key})
    )
    assert f"{path}: not an lmsuite training state, or damaged" in victim.finish(beside=["model_6.replaced"])


def test_a_run_with_only_damaged_checkpoints_starts_from_nothing_else(small, three_checkpoints):
    victim = three_checkpoints[1]
    victim.rewind()
    for step in (2, 4, 6):
        flip(victim.save_dir / f"model_{step}" / "optimizer-00001.h5", random.Random(step))
    before = folder_bytes(victim.save_dir)
    for source in ({}, {"init_from": victim.undisturbed}, {"continue_from": victim.undisturbed / "model_2"}):
        log = victim.train(victim.save_dir, status=2, **source)
        assert log.count("skipping") == 2 and "no checkpoint" in log.splitlines()[-1]
    assert folder_bytes(victim.save_dir) == before


def test_every_reader_of_a_save_dir_takes_its_newest_good_checkpoint(small, three_checkpoints, tmp_path):
    victim = three_checkpoints[1]
    victim.rewind()
    save_dir, scoring = victim.save_dir, ["--data_path", small.validation, "--max_tokens", 100]
    config = save_dir / "model_6" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 1e-2}))
    flip(save_dir / "model_4" / "optimizer-00002.h5", random.Random(SEED))
    before, options = folder_bytes(save_dir), victim.options | {"val_data_path": None}

    logs = [
        run("lm-eval", "--checkpoint", save_dir, *scoring, ranks=2).stderr,
        run("lm-convert", save_dir, tmp_path / "export").stderr,
        small.train(tmp_path / "init", init_from=save_dir, **options | {"num_training_steps": 1}).stderr,
    ]
    assert all(log.count("skipping") == 1 and str(config) in log and "model_4" in log for log in logs), logs
    ours, theirs = checkpoint_weights(tmp_path / "init", 1), checkpoint_weights(save_dir, 4)  # the first rate is 0
    assert all((ours[name] == theirs[name]).all() for name in theirs)
    assert "model_2 after step 2" in small.train(tmp_path / "on", continue_from=save_dir, **options).stderr

    refused("lm-eval", "--checkpoint", config.parent, *scoring, saying=[config, "checksum"])
    refused("lm-convert", config.parent, tmp_path / "none", saying=[config, "checksum"])
    assert folder_bytes(save_dir) == before
    edited = shutil.copytree(config.parent, tmp_path / "edited")
    (edited / "training_state.json").unlink()
    run("lm-convert", edited, tmp_path / "export")


def test_json_files_that_an_editor_has_saved_again_are_no_damage(three_checkpoints):
    victim = three_checkpoints[1]
    victim.rewind()
    for path in (victim.save_dir / "model_6").glob("*.json"):
        values = json.loads(
            path.read_text(), parse_float=lambda text: float(text) if float(text) % 1 else int(float(text))
        )
        path.write_text(json.dumps(values, indent="\t", sort_keys=True), encoding="utf-8-sig", newline="\r\n")
    assert "skipping" not in victim.train(victim.save_dir)
    assert folder_bytes(victim.save_dir / "model_8") == folder_bytes(victim.undisturbed / "model_8")
