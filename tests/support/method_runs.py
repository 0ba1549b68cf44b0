"""Runs of the registered methods, each made once however many tests compare with it."""

from support.methods import options_of


class MethodRuns:
    """`changes` are those of methods.options_of. A run is given by its save_dir, which tests must not alter."""

    def __init__(self, small, tmp_path_factory):
        self.small, self.folders, self.made = small, tmp_path_factory, {}

    def train(self, name, **changes):
        key = repr((name, sorted(changes.items())))
        if key not in self.made:
            folder = self.folders.mktemp(name)
            self.small.train(folder / "run", **options_of(name, folder, **changes))
            self.made[key] = folder / "run"
        return self.made[key]

    def reference(self, name, **changes):
        """It has a checkpoint of every update."""
        return self.train(name, save_every=1, **changes)

    def evaluating(self):
        """Changes that put evaluations before and after each method's event."""
        return {"val_data_path": self.small.validation, "eval_max_tokens": 60, "eval_every": 3}
