"""Reads the record of a run, which lm-train may be adding to, cutting back after a crash, or beginning anew."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

SETTINGS_VERSION = 1
MAX_JSON_BYTES = 16 << 20  # This bounds settings.json, and each line of a journal.
STEP = re.compile(rb'"update_step"\s*:\s*(\d{1,18})\s*[,}]')
EVALUATION = b'"eval_'
# These members of a line say what was measured, and are no measurements.
LABELS = {"tensor", "change_since_step", "val_data_hash", "layout", "max_length"}
# A tensors.jsonl whose lines lack these is the user's own file, and is not sent.
TENSOR_KEYS = {"tensor", "grad_norm", "weight_norm", "update_norm"}
# The jobs of one run may differ in these options.
OPTIONS_OF_A_JOB = {"save_dir", "wall_time", "threads", "device", "device_memory", "batch_size", "sharding"}
OPTIONS_OF_A_JOB |= {"gradient_accumulation", "activation_checkpointing", "optimizer_batch_memory", "claim_timeout"}
OPTIONS_OF_A_JOB |= {"save_every", "checkpoint_interval", "wandb_project_name", "entity", "model_name", "name", "tags"}
OPTIONS_OF_A_JOB |= {"refresh_memory"}


class BadInput(Exception):
    """The message has the file, the cause and the remedy. The exit status is 2."""


def parse_object(text: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(text) if len(text) <= MAX_JSON_BYTES else None
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def load_object(path: Path) -> dict[str, Any] | None:
    """The result is None if the file is missing or is no JSON object."""
    try:
        with path.open("rb") as file:
            return parse_object(file.read(MAX_JSON_BYTES + 1))
    except (FileNotFoundError, NotADirectoryError):
        return None


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def scalars(line: dict[str, Any]) -> dict[str, float]:
    """lm-train writes null for a number that is not finite. wandb reserves the names that start with _."""
    return {
        key: math.nan if value is None else value
        for key, value in line.items()
        if (value is None or type(value) in (int, float)) and key.split("/")[0] not in LABELS and key[:1] != "_"
    }


class Journal:
    """A file of JSON lines in the order of their steps, read in passes. A pass starts after the last `commit`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged: set[int] = set()  # These are hashes, since a later pass may meet a line again.
        self._offset, self._line_before = 0, b""
        self._taken = (0, b"")
        self._file: BinaryIO | None = None
        self._end = 0
        self._next: tuple[int, bytes] | None = None

    def begin_pass(self) -> Journal:
        """The file is opened anew, which makes NFS show what other machines wrote. A pass ignores later growth."""
        try:
            self._file = self.path.open("rb")
        except FileNotFoundError:
            return self
        self._end = os.fstat(self._file.fileno()).st_size
        self._file.seek(self._offset - len(self._line_before))
        if self._file.read(len(self._line_before)) != self._line_before:  # A resume has cut the file back.
            self._offset, self._line_before = 0, b""
        self._file.seek(self._offset)
        self._taken = (self._offset, self._line_before)
        return self

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = self._next = None

    def next_step(self) -> int | None:
        """The result is None at the end of the pass. A last line that lacks its newline is still being written."""
        while self._file and not self._next and self._file.tell() < self._end:
            text = self._file.readline(MAX_JSON_BYTES + 1)
            if len(text) <= MAX_JSON_BYTES and not text.endswith(b"\n"):
                self._end = 0
            elif step := STEP.search(text):
                self._next = (int(step[1]), text)
            elif text.strip():
                self.damaged.add(hash(text))
        return self._next[0] if self._next else None

    def take_through(self, last_step: int) -> Iterator[bytes]:
        while self.next_step() is not None and self._file and self._next and self._next[0] <= last_step:
            text, self._next = self._next[1], None
            self._taken = (self._file.tell(), text)
            yield text

    def commit(self) -> None:
        self._offset, self._line_before = self._taken

    def parse(self, text: bytes) -> dict[str, Any]:
        line = parse_object(text)
        if line is None:
            self.damaged.add(hash(text))
        return line or {}


class RunRecord:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metrics, self.tensors = Journal(folder / "metrics.jsonl"), Journal(folder / "tensors.jsonl")
        self.settings: dict[str, Any] = {}
        self.last_step = -1  # `rows` has given or passed over this step.
        self.withheld_step: int | None = None
        self.late_evaluation: dict[str, float] = {}  # `rows` passed over this one, and gave no later one.

    def read_settings(self) -> bool:
        """The result is False if there is no settings.json."""
        path = self.folder / "settings.json"
        settings = load_object(path)
        if settings is None and not path.exists():
            return False
        if not settings or not isinstance(settings.get("options"), dict) or "format_version" not in settings:
            raise BadInput(f"{path}: it is damaged, or lm-train did not write it; give the save_dir of a run")
        if settings["format_version"] != SETTINGS_VERSION:
            raise BadInput(f"{path}: a later release wrote it; use that release's lm-wandb")
        self.settings = settings
        return True

    def option(self, name: str) -> Any:
        return self.settings["options"].get(name)

    def config(self) -> dict[str, Any]:
        """The options stand at the top level, as the reference trainers log theirs, beside the other members."""
        skipped = ("options", "format_version", "derived", "changed_options")
        members = {key: value for key, value in self.settings.items() if key not in skipped}
        return {**members, **self.settings["options"]}

    def experiment(self) -> str:
        """Two starts from nothing have one digest if they train the same model on the same data in the same way."""
        options = {key: value for key, value in self.settings["options"].items() if key not in OPTIONS_OF_A_JOB}
        return digest([options, *(self.settings.get(key) for key in ("data_hash", "model", "source"))])

    def beginning(self) -> str | None:
        """The first step's line has a measured throughput, so its digest tells this start from any other."""
        with closing(Journal(self.metrics.path).begin_pass()) as journal:
            lines = (journal.parse(text) for text in journal.take_through(2**63))
            return next((digest(line) for line in lines if "loss" in line), None)

    def has_replaced_a_start(self) -> bool:
        """lm-train moves the metrics aside when a job finds steps that no checkpoint holds."""
        return any(self.folder.glob("metrics.jsonl.replaced*"))

    def has_live_job(self) -> bool:
        """A job keeps the time of its lease fresh. docs/checkpoints.md describes the lease."""
        for lease in self.folder.glob(".claim/*"):
            try:
                owner = load_object(lease / "holder.json") or {}
                silence = time.time() - lease.stat().st_mtime
            except OSError:
                continue
            is_dead = owner.get("host") == socket.gethostname() and not Path(f"/proc/{owner.get('pid')}").exists()
            if not is_dead and silence < max(owner.get("timeout", 0), 60):
                return True
        return False

    def is_finished(self) -> bool:
        return bool(self.last_step >= self.settings.get("last_update", math.inf))

    def _is_evaluated_at(self, step: int) -> bool:
        every = self.option("eval_every")
        is_due = step == self.settings.get("last_update") or (every and step % every == 0)
        return bool(is_due and (self.option("val_data_path") or self.option("val_set")))

    def rows(self, first_step: int, may_grow: bool) -> Iterator[tuple[int, dict[str, float]]]:
        """Gives all numbers of each new step from `first_step` on, as one row.

        wandb takes nothing more for a step that it has. So the last step is withheld while a job may add to it, and
        while it lacks an evaluation that the next job will make up.
        """
        self.withheld_step = None
        with closing(self.metrics.begin_pass()) as metrics, closing(self.tensors.begin_pass()) as tensors:
            while (step := metrics.next_step()) is not None:
                texts = list(metrics.take_through(step))
                evaluations = [text for text in texts if EVALUATION in text]
                is_new = step >= first_step
                is_last = metrics.next_step() is None
                if is_new and is_last and (may_grow or (self._is_evaluated_at(step) and not evaluations)):
                    self.withheld_step = step
                    return
                row: dict[str, float] = {}
                for text in texts if is_new else evaluations:
                    row.update(scalars(metrics.parse(text)))
                for text in tensors.take_through(step):
                    line = tensors.parse(text) if is_new else {}
                    if line.get("update_step") == step and line.keys() >= TENSOR_KEYS:
                        del line["update_step"]
                        row.update({f"{key}/{line.get('tensor')}": value for key, value in scalars(line).items()})
                metrics.commit()
                tensors.commit()
                self.last_step = step
                if evaluations:
                    self.late_evaluation = {} if is_new else {key: row[key] for key in row if key != "update_step"}
                if is_new and row:
                    first_step = step + 1
                    yield step, row
