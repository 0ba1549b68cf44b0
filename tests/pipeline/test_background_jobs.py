"""CI's linters and builds run as background jobs, whose failure must still fail it."""

import subprocess

from support.programs import ROOT


def run_script(text):
    """It returns once every process that holds the output's pipe has ended."""
    script = f"set -euo pipefail; source scripts/background.sh; {text}"
    result = subprocess.run(["bash", "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=120)
    return result.returncode, result.stdout


def test_a_job_gives_its_output_and_status_when_asked_even_long_after_its_end():
    jobs = "work() { echo found >&2; (exit 3); echo went on; }; start_job bad work; start_job good echo fine"
    later = "while kill -0 ${running_jobs[bad]}; do sleep 0.05; done; start_job other true; echo tests"
    assert run_script(f"{jobs}; {later}; finish_job good; finish_job bad; echo passed") == (3, "tests\nfine\nfound\n")


def test_a_failure_stops_the_jobs_and_their_children():
    work = "exec 3>&1; work() { sleep 300 & touch $job_logs/started; wait; }; start_job long work"
    assert run_script(f"{work}; until [[ -e $job_logs/started ]]; do sleep 0.05; done; false") == (1, "")
