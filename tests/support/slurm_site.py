"""A user's folder, with an awkward name, that holds a copy of the job scripts and a site file."""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from support.programs import BUILD, ENVIRONMENT, ROOT, run
from support.slurm_cluster import ENDED, wait_until
from support.small_run import CONFIG, made_up_texts
from support.tokenizing import json_lines

AWKWARD = """Ann's "big" $run [é]"""
DATA, RUNS = f"{AWKWARD} data", f"{AWKWARD} runs"
EXPORTED_FILES = {
    "README.md",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
}
SMALL_OPTIONS = {"max_length": 16, "total_batch_size": 4, "num_training_steps": 6, "warmup_steps": 2, "lr": 3e-3}
SRUN_OPTIONS = ["--mpi=pmix" if "openmpi" in os.environ.get("LMSUITE_MPIEXEC", "") else "--mpi=pmi2"]


def c4_file(seed):
    return gzip.compress(json_lines(made_up_texts(100, seed)), mtime=0)


class Site:
    """Without a cluster, its sbatch is a stand-in that writes its arguments to `submitted`."""

    def __init__(self, parent, cluster=None):
        self.folder, self.cluster = parent / AWKWARD, cluster
        self.data, self.runs, self.file = self.folder / DATA, self.folder / RUNS, self.folder / "my site.sh"
        self.scripts = shutil.copytree(ROOT / "slurm", self.folder / "slurm")
        (self.folder / "build").symlink_to(BUILD)
        # No test may reach the real hub: curl opens no connection for this address.
        self.environment = {"LMSUITE_SITE": self.file, "HF_ENDPOINT": "nothing://here", "HF_TOKEN": ""}
        self.environment |= {"OMP_NUM_THREADS": 1, "no_proxy": "*"}
        self.write_recipe("small")
        self.set(DATA=DATA, RUNS=RUNS, TOKENIZER="bytes", RECIPE="./small.json", SRUN_OPTIONS=SRUN_OPTIONS)
        self.set(TRAIN_OPTIONS=["--device", "cpu"])
        if not cluster:
            self.replace_program("sbatch", 'printf "%s\\n" "$*" >>submitted; wc -l <submitted')

    def set(self, *commands, **settings):
        """Later settings win, as in any shell script."""
        with self.file.open("a") as file:
            for name, value in settings.items():
                text = f"({shlex.join(map(str, value))})" if isinstance(value, list) else shlex.quote(str(value))
                print(f"{name}={text}", file=file)
            print(*commands, sep="\n", file=file)

    def replace_program(self, name, body):
        program = self.folder / "stand-ins" / name
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/bash\n{body}\n")
        program.chmod(0o755)
        self.set(f"PATH={shlex.quote(str(program.parent))}:$PATH")

    def write_recipe(self, name, **changes):
        (self.folder / "model.json").write_text(json.dumps(CONFIG))
        options = {"model_config": "model.json", **SMALL_OPTIONS, **changes}
        (self.folder / f"{name}.json").write_text(json.dumps({"options": options}))

    def write_c4(self, train_files):
        (self.data / "c4").mkdir(parents=True, exist_ok=True)
        (self.data / "c4/c4-validation.00000-of-00008.json.gz").write_bytes(c4_file(1024))
        for number in range(train_files):
            (self.data / f"c4/c4-train.{number:05}-of-01024.json.gz").write_bytes(c4_file(number))

    def use_datasets_of(self, small):
        shutil.copytree(small.dataset.parent, self.data)
        run("lm-shard", "--output", self.data / "validation.h5", small.validation)

    def command(self, *command, status=0):
        if self.cluster:
            return self.cluster.run(*command, status=status, env=self.environment, cwd=self.folder)
        environment = {name: value for name, value in ENVIRONMENT.items() if not name.startswith("SLURM")}
        environment |= {name: str(value) for name, value in self.environment.items()}
        options = {"cwd": self.folder, "env": environment, "capture_output": True, "text": True, "timeout": 300}
        result = subprocess.run(list(map(str, command)), **options)
        assert result.returncode == status, result.stderr
        return result

    def run(self, script, *arguments, status=0):
        return self.command(self.scripts / script, *arguments, status=status)

    def submitted(self):
        record = self.folder / "submitted"
        return record.read_text().splitlines() if record.exists() else []

    def sbatch(self, script, *arguments, options=()):
        path = os.path.relpath(self.scripts / script, self.folder)
        return Job(self, self.command("sbatch", "--parsable", *options, path, *arguments).stdout.strip())

    def jobs_of(self, script, *arguments):
        """Those that the script submits."""
        return [Job(self, number) for number in self.run(script, *arguments).stdout.split()]


class Job:
    """A job or a whole array."""

    def __init__(self, site, number):
        self.site, self.number, self.cluster = site, number, site.cluster

    def log(self):
        logs = [log for log in self.site.folder.glob("*.log") if re.search(rf"-{self.number}(_\d+)?$", log.stem)]
        return "".join(log.read_text(errors="replace") for log in sorted(logs))

    def tasks(self):
        return self.cluster.jobs("--states=all", f"--jobs={self.number}")

    def restarts(self):
        return int(self.tasks()[0]["RestartCnt"])

    def starts(self):
        """The update that each start of lm-train began from."""
        return [int(update) for update in re.findall(r"starts from step (\d+)", self.log())]

    def wait_for(self, event):
        def happened():
            self.cluster.hurry()
            has_ended = not self.cluster.jobs()
            value = event()
            assert value or not has_ended, self.log()
            return value

        return wait_until(happened, lambda: f"{self.tasks()}\n{self.log()}")

    def expect_end(self, state="COMPLETED"):
        """Returns the log."""
        self.wait_for(lambda: all(task["State"] in ENDED for task in self.tasks()))
        assert {task["State"] for task in self.tasks()} == {state}, self.log()
        return self.log()

    def exit_status(self):
        return int(re.search(r" ExitCode=(\d+)", self.cluster.run("scontrol", "show", "job", self.number).stdout)[1])

    def process_of_rank(self, rank):
        wanted = {f"SLURM_JOB_ID={self.number}", f"SLURM_PROCID={rank}", f"SLURM_CONF={self.cluster.folder}/slurm.conf"}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_rank = (process / "comm").read_text() == "lm-train\n"
                if is_rank and wanted <= set((process / "environ").read_text().split("\0")):
                    return int(process.name)
        raise AssertionError(f"rank {rank} is not running:\n{self.log()}")
