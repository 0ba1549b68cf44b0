"""A run that faults are brought upon, and the undisturbed run that it must come to equal."""

import shutil

from support.file_faults import outcome, running, stages_in, with_file_fault
from support.small_run import folder_bytes, metrics


def checkpoint_steps(save_dir):
    names = (path.name.removeprefix("model_") for path in save_dir.glob("model_*"))
    return sorted(int(name) for name in names if name.isdigit())


def entries(save_dir):
    return sorted(path.name for path in save_dir.iterdir())


class Survivor:
    """`options` are for SmallRun.train, and must give `num_training_steps`."""

    def __init__(self, small, folder, ranks=1, **options):
        self.small, self.folder, self.ranks, self.options = small, folder, ranks, options
        self.undisturbed, self.start, self.save_dir = folder / "undisturbed", folder / "start", folder / "it's a run"
        self.train(self.undisturbed, keep_checkpoints=0)

    def train(self, save_dir, **changes):
        return self.small.train(save_dir, ranks=self.ranks, **self.options | changes).stderr

    def launch(self, env=None, **fault):
        arguments = self.small.arguments(self.save_dir, self.options)
        prefix = with_file_fault(**{"place": self.save_dir} | fault)
        return running("lm-train", *arguments, ranks=self.ranks, prefix=prefix, env=env)

    def suffer(self, **fault):
        with self.launch(**fault) as process:
            return outcome(process)

    def begin_after(self, update):
        """From now on `rewind` gives a save_dir that has this checkpoint, a later line of metrics, and a dead job's
        draft."""
        self.train(self.start, stop_after=update, status=75)
        shutil.copytree(self.start / f"model_{update}", self.start / f"model_{update + 1}.partial")
        with open(self.start / "metrics.jsonl", "a") as file:
            file.write(f'{{"update_step": {update + 1}, "loss": 1}}\n')
        return self

    def rewind(self):
        shutil.rmtree(self.save_dir, ignore_errors=True)
        if self.start.exists():
            shutil.copytree(self.start, self.save_dir)

    def stages(self, calls, rank=0, **fault):
        trace = self.folder / "trace"
        trace.write_text("")
        self.rewind()
        assert self.suffer(calls=calls, rank=rank, trace=trace, **fault)[0] == 0
        return stages_in(trace, self.save_dir)

    def check_sound(self, at_least=0):
        """All that is named like a checkpoint is the undisturbed run's. Gives the newest one's update."""
        steps = checkpoint_steps(self.save_dir)
        for name in (f"model_{step}" for step in steps):
            assert folder_bytes(self.save_dir / name) == folder_bytes(self.undisturbed / name), name
        assert max(steps, default=0) >= at_least
        return max(steps, default=0)

    def check_finished(self, beside=()):
        self.check_sound(self.options["num_training_steps"])
        assert metrics(self.save_dir) == metrics(self.undisturbed)
        kept = checkpoint_steps(self.undisturbed)[-self.options.get("keep_checkpoints", 0) :]
        expected = ["metrics.jsonl", "settings.json", "tensorboard", *beside, *(f"model_{step}" for step in kept)]
        assert entries(self.save_dir) == sorted(expected)

    def finish(self, beside=(), **changes):
        log = self.train(self.save_dir, **changes)
        self.check_finished(beside)
        return log
