"""Sends the record of a run to Weights & Biases through the official client. upload/main.c starts it.

wandb's step is the run's `update_step`, and wandb's history only grows. Online, the server says which step comes next.
A connection lasts from `wandb.init` to `finish`. Offline, each writes a folder of its own, a segment, and the ledger
says where the last whole one ended.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import math
import os
import re
import select
import shlex
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from run_record import BadInput, RunRecord, digest, load_object

if TYPE_CHECKING:
    import wandb

POLL_SECONDS = 1
MAX_CONNECTIONS_LOST = 3
EXIT_STOPPED = 75

# The client would otherwise describe this process and its machine, which are not the training's. It ignores a variable
# that it does not know, where an unknown argument would be an error.
CLIENT_ENVIRONMENT = {
    "WANDB_CONSOLE": "off",
    "WANDB_SAVE_CODE": "false",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_SAVE_REQUIREMENTS": "false",
    "WANDB_STOP_ON_FATAL_ERROR": "true",  # The client then sends us SIGINT, which ends a --follow that is in vain.
}


class Failure(Exception):
    """The message has the cause and the remedy. The exit status is 1."""


@dataclasses.dataclass
class Options:
    follow: bool
    with_job: float | None
    project: str | None
    entity: str | None
    name: str | None
    tags: str | None


class Terminal:
    """Keeps the three standard streams from the client, which then cannot ask for a key, print, or hold a pipe open."""

    def __init__(self) -> None:
        self.input, self._messages = os.dup(0), os.dup(2)
        self._redirect(Path(os.devnull), os.O_RDWR, (0, 1, 2))

    @staticmethod
    def _redirect(path: Path, flags: int, streams: tuple[int, ...]) -> None:
        descriptor = os.open(path, flags, 0o666)
        for stream in streams:
            os.dup2(descriptor, stream)
        os.close(descriptor)

    def log_client_to(self, path: Path) -> None:
        self._redirect(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, (1, 2))

    def say(self, message: str) -> None:
        line = "".join(character if character.isprintable() else "?" for character in message)
        with contextlib.suppress(OSError):  # The reader may be a job that was killed.
            os.write(self._messages, f"lm-wandb: {line}\n".encode())


class Ending:
    """Tells when to stop following: when lm-train's job ends, or at a signal."""

    def __init__(self, options: Options, terminal: Terminal) -> None:
        self.follows = options.follow or options.with_job is not None
        self.is_with_job = options.with_job is not None
        self.job_has_ended = self.job_has_failed = self.is_interrupted = False
        self._wakeup, self._waker = os.pipe()
        if options.with_job is not None:
            threading.Thread(target=self._await_job, args=(terminal.input, options.with_job), daemon=True).start()
        # Under lm-train the signals that stop a job stay blocked, since the job still saves and logs after them.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, _frame: object) -> None:
        self.is_interrupted = True
        signal.signal(number, signal.SIG_DFL)
        os.write(self._waker, b".")

    def _await_job(self, descriptor: int, seconds: float) -> None:
        """A job that was killed writes no status. It cannot end a hung client either, so the alarm does."""
        status = b""
        with contextlib.suppress(OSError):
            while piece := os.read(descriptor, 16):
                status += piece
        signal.alarm(math.ceil(seconds))
        self.job_has_failed = status.strip() not in (b"0", b"%d" % EXIT_STOPPED)
        self.job_has_ended = True
        os.write(self._waker, b".")

    def has_come(self) -> bool:
        return not self.follows or self.job_has_ended or self.is_interrupted

    def pause(self) -> None:
        select.select([self._wakeup], [], [], POLL_SECONDS)


@dataclasses.dataclass
class Ledger:
    """Says which wandb run a save_dir is, and how far that has come. It holds no secret."""

    beginning: str
    experiment: str
    run_id: str
    project: str | None = None
    entity: str | None = None
    next_step: int = 0  # Connections that closed in good order have sent the steps before this one.
    open_segment: str | None = None  # The offline folder of this name may lack any of the steps that it was given.

    @staticmethod
    def load(path: Path, record: RunRecord, beginning: str) -> Ledger:
        """A crash before the first checkpoint begins the metrics anew. With the same settings, it is the same run."""
        experiment = record.experiment()
        if path.exists():
            try:
                ledger = Ledger(**(load_object(path) or {}))
            except TypeError:
                raise BadInput(f"{path}: it is damaged; remove it, and the offline-run folders beside it") from None
            if ledger.beginning == beginning or (ledger.experiment == experiment and record.has_replaced_a_start()):
                return dataclasses.replace(ledger, beginning=beginning)
        return Ledger(beginning, experiment, run_id=digest([beginning, record.settings.get("data_hash")]))

    def save(self, path: Path) -> None:
        partial = path.with_name(f"{path.name}.partial")
        with partial.open("w") as file:
            json.dump(dataclasses.asdict(self), file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)

    def aim_at(self, run_id: str, project: str, entity: str | None) -> None:
        """Another wandb run has none of the steps. An entity that was left to the account may now be named."""
        if (run_id, project, entity) != (self.run_id, self.project, self.entity or entity):
            self.next_step = 0
        self.run_id, self.project, self.entity = run_id, project, entity

    def replace_open_segment(self, folder: Path, segment: str | None) -> None:
        """The steps of a segment that was left open are written again, so they would be there twice."""
        if self.open_segment != segment and re.fullmatch(r"offline-run-[^/]+", self.open_segment or ""):
            shutil.rmtree(folder / str(self.open_segment), ignore_errors=True)
        self.open_segment = segment


def command_for(folder: Path) -> str:
    return f"lm-wandb {shlex.quote(os.path.abspath(folder))}"


def import_client() -> None:
    os.environ.update(CLIENT_ENVIRONMENT)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.pop("WANDB_SERVICE", None)  # It would name the client of a Python program that started the job.
    try:
        from wandb import init  # noqa: F401
    except Exception as error:
        install = f"{shlex.quote(sys.executable)} -m pip install --upgrade wandb"
        raise Failure(
            f"cannot import wandb ({summary_of(error)}); run {install}, or set LMSUITE_PYTHON to a Python that has it"
        ) from error


def summary_of(error: BaseException) -> str:
    text = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    key = os.environ.get("WANDB_API_KEY", "").strip()
    return text.replace(key, "...") if key else text


def next_step_on_server(run: wandb.Run) -> int:
    """The client learns a resumed run's step at its first `log`. It ignores a row for a step that is past."""
    run.log({}, step=-1, commit=False)
    return run.step


def upload_error(run: wandb.Run) -> str | None:
    """When the server refuses the steps for good, `finish` raises nothing, and only the service's log has the cause."""
    with contextlib.suppress(OSError), open(run.settings.log_internal, errors="replace") as log:
        for line in log:
            if found := re.search(r'filestream: fatal error: ([^"]{1,200})', line):
                return found[1]
    return None


class Upload:
    """Sends one save_dir, in one connection, or in several if the client dies or the run begins anew."""

    def __init__(self, folder: Path, options: Options, terminal: Terminal, ending: Ending) -> None:
        self.folder, self.options, self.terminal, self.ending = folder, options, terminal, ending
        self.command = command_for(folder)
        self.is_open = False  # The client has opened the run in this connection.

    def send(self) -> None:
        connections_lost = 0
        while True:
            record = RunRecord(self.folder)
            beginning = self._await_first_step(record)
            if beginning is None:
                return
            with self._lock(beginning) as ledger_path:
                try:
                    if self._send_in_one_connection(record, beginning, ledger_path):
                        return
                except (BadInput, Failure):
                    raise
                except Exception as error:
                    traceback.print_exc()
                    connections_lost += 1
                    if not self.is_open or connections_lost == MAX_CONNECTIONS_LOST:
                        raise Failure(self._explain(error, ledger_path.parent)) from error
                finally:
                    self._end_client()

    def _end_client(self) -> None:
        """The next connection starts a new service, since SLURM's SIGTERM to all processes kills this one."""
        import wandb

        self.is_open = False
        with contextlib.suppress(Exception):
            wandb.teardown(exit_code=1)

    def _explain(self, error: Exception, client_folder: Path) -> str:
        cause = summary_of(error)
        if re.search(r"api.key|error 401", cause, re.IGNORECASE) or type(error).__name__ == "AuthenticationError":
            return f"wandb is not logged in ({cause}); run wandb login or set WANDB_API_KEY, and then {self.command}"
        if type(error).__name__ in ("UsageError", "ValidationError"):
            return f"wandb refuses a setting ({cause}); give another, as in {self.command} --project NAME"
        return (
            f"wandb failed ({cause}); see {client_folder / 'lm-wandb.log'}, and run {self.command} --follow "
            "on a machine that reaches wandb"
        )

    def _await_first_step(self, record: RunRecord) -> str | None:
        """The result is the run's beginning, or None if there is nothing to send."""
        has_waited = False
        while True:
            is_last_look = self.ending.has_come()
            beginning = record.beginning() if self.folder.is_dir() else None
            has_settings = record.read_settings()
            if beginning and has_settings:
                return beginning
            if is_last_look and self.ending.follows:
                return None
            if is_last_look:
                lack = "no step in a metrics.jsonl" if has_settings else "no settings.json"
                raise BadInput(f"{self.folder}: there is {lack}; give a run's save_dir, or --follow to wait for one")
            if not has_waited and not self.ending.is_with_job:
                self.terminal.say(f"waiting for the first step in {self.folder}")
            has_waited = True
            self.ending.pause()

    @contextlib.contextmanager
    def _lock(self, beginning: str) -> Iterator[Path]:
        """Gives the ledger's path. That of a run which is not ours to write to lies in WANDB_DIR."""
        path = self.folder / "wandb" / "lmsuite.json"
        if not os.access(self.folder, os.W_OK):
            if not os.environ.get("WANDB_DIR"):
                raise BadInput(f"{self.folder}: it cannot be written; set WANDB_DIR to a folder for the client's files")
            path = Path(os.environ["WANDB_DIR"]) / "wandb" / f"lmsuite-{beginning}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        self.terminal.log_client_to(path.parent / "lm-wandb.log")
        with path.with_suffix(".lock").open("a") as lock:
            while True:
                is_last_try = self.ending.has_come() or not self.ending.is_with_job
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if is_last_try:
                        raise Failure(f"{self.folder}: another lm-wandb is sending it; leave it to that one") from None
                    self.ending.pause()
                    continue
                except OSError:  # Some cluster file systems have no locks.
                    pass
                break
            yield path

    def _open(self, record: RunRecord, ledger: Ledger) -> wandb.Run:
        import wandb

        usual = wandb.setup().settings  # These come from wandb's own variables and settings files.
        options = self.options
        ledger.aim_at(
            usual.run_id or ledger.run_id,
            options.project or record.option("wandb_project_name") or usual.project or ledger.project or "lmsuite",
            options.entity or record.option("entity") or usual.entity or ledger.entity,
        )
        name = options.name or record.option("name") or usual.run_name or record.option("model_name")
        tags = ",".join([record.option("tags") or "", options.tags or "", *(usual.run_tags or ())]).split(",")
        return wandb.init(
            id=ledger.run_id,
            resume="allow",
            project=ledger.project,
            entity=ledger.entity,
            name=name or os.fsencode(self.folder.resolve().name).decode(errors="replace"),
            tags=list(dict.fromkeys(tag.strip() for tag in tags if tag.strip())) or None,
            config=record.config(),
            dir=os.environ.get("WANDB_DIR") or self.folder.resolve(),
        )

    def _send_in_one_connection(self, record: RunRecord, beginning: str, ledger_path: Path) -> bool:
        """The result is False if the save_dir has begun anew meanwhile."""
        ledger = Ledger.load(ledger_path, record, beginning)
        run = self._open(record, ledger)
        if run.disabled:
            self.terminal.say("nothing is sent, as wandb is disabled; set WANDB_MODE to online or offline")
            return True
        self.is_open = True
        segment = Path(run.dir).parent
        ledger.replace_open_segment(segment.parent, segment.name if run.offline else None)
        ledger.save(ledger_path)
        first_step = ledger.next_step if run.offline else next_step_on_server(run)
        destination = str(segment) if run.offline else run.url
        if self.ending.follows:
            self.terminal.say(f"{'writing' if run.offline else 'sending'} the run to {destination}")

        sent, is_same_start = self._follow(run, record, beginning, first_step)
        run.summary.update(record.late_evaluation)
        run.finish(exit_code=int(self.ending.job_has_failed))
        if cause := upload_error(run):
            raise Failure(
                f"wandb refused the steps ({cause}); check your access to the project, and run {self.command}"
            )
        ledger.next_step, ledger.open_segment = max(first_step, sent.stop), None
        if ledger_path.exists():
            ledger.save(ledger_path)
        self._report(run, record, sent, destination)
        return is_same_start

    def _follow(self, run: wandb.Run, record: RunRecord, beginning: str, first_step: int) -> tuple[range, bool]:
        """The results are the steps that were sent, and whether the metrics still have that beginning."""
        sent, config = range(0), record.config()
        while True:
            is_last_pass = self.ending.has_come()
            may_grow = not self.ending.job_has_ended if self.ending.is_with_job else record.has_live_job()
            if not record.read_settings() or record.beginning() != beginning:
                return sent, False
            if record.config() != config:  # A later job has other settings.
                config = record.config()
                run.config.update(config, allow_val_change=True)  # type: ignore[no-untyped-call]
            for step, row in record.rows(max(first_step, sent.stop), may_grow):
                run.log(row, step=step, commit=True)
                sent = range(sent.start if sent else step, step + 1)
                if self.ending.is_interrupted:
                    break
            if is_last_pass or (record.is_finished() and not may_grow):
                return sent, True
            self.ending.pause()

    def _report(self, run: wandb.Run, record: RunRecord, sent: range, destination: str | None) -> None:
        for journal in (record.metrics, record.tensors):
            if journal.damaged:
                self.terminal.say(f"warning: {journal.path}: left out {len(journal.damaged)} damaged lines")
        steps = f"steps {sent.start} to {sent.stop - 1}" if sent else "no new step"
        line = f"{'wrote' if run.offline else 'sent'} {steps} to {destination}"
        if record.withheld_step is not None:
            line += f"; step {record.withheld_step} waits until its job or its evaluation is done"
        if run.offline:
            line += f"; to upload the run: wandb sync {shlex.quote(str(Path(run.dir).parents[1]))}/offline-*-{run.id}*"
        if self.ending.is_interrupted:
            line += f"; this upload was stopped, and {self.command} carries on"
        self.terminal.say(line)


def send(folder: Path, options: Options, terminal: Terminal, ending: Ending) -> int:
    """The result is an exit status, and each but 0 comes with one line."""
    try:
        Upload(folder, options, terminal, ending).send()
        return 0
    except (BadInput, Failure) as error:
        terminal.say(str(error))
        return 2 if isinstance(error, BadInput) else 1
    except Exception as error:
        traceback.print_exc()
        terminal.say(f"{folder}: cannot send it ({summary_of(error)}); correct that, and run {command_for(folder)}")
        return 1


def main(arguments: list[str]) -> int:
    terminal, options = Terminal(), Options(**json.loads(arguments[0]))
    ending = Ending(options, terminal)
    try:
        import_client()
    except Failure as failure:
        terminal.say(str(failure))
        return 0 if ending.is_with_job else 1
    status = 0
    for folder in arguments[1:]:
        status = max(status, send(Path(folder), options, terminal, ending))
        if ending.is_interrupted:
            status = status or EXIT_STOPPED
            break
    return 0 if ending.is_with_job else status  # lm-train takes any other status for a death without a message.


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))  # The client's threads and exit hooks could wait for a service that has died.
