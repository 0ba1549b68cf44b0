"""The archive of scripts/gpu-check.sh --pack stands alone, and recompiles its kernels."""

import re
import subprocess
import tarfile

import pytest
from support.gpu_check import cache_entry, gpu_check, results_in, section_of
from support.programs import FULL

LIBRARIES_OF_ANY_HOST = r"lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so\.\d+"


@pytest.fixture(scope="module", autouse=True)
def built_with_mpich():
    version = subprocess.run([cache_entry("MPIEXEC_EXECUTABLE"), "--version"], capture_output=True, text=True)
    if "HYDRA" not in version.stdout:
        pytest.skip("needs a build with MPICH")


@pytest.fixture(scope="module")
def root(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive") / "a gpu host"
    folder.mkdir()
    gpu_check("--pack", folder / "the check.tar.xz", "--emulated", status=0)
    assert (folder / "the check.tar.xz").stat().st_size < 50 << 20
    with tarfile.open(folder / "the check.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "lmsuite-gpu-check/lmsuite"


def test_the_programs_need_no_library_of_this_machine(root):
    programs = sorted((root / "build/bin").iterdir())
    assert {"lm-train", "lm-eval", "mpiexec", "hydra_pmi_proxy"} <= {program.name for program in programs}
    for program in programs:
        listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
        found = re.findall(r"(\S+) => (.*)", listing)
        assert found
        for name, path in found:
            assert path.startswith(str(root)) or re.fullmatch(LIBRARIES_OF_ANY_HOST, name), (program, path)


def test_its_golden_cases_run_on_the_emulator(root, tmp_path):
    one_case = {"LMSUITE_FULL": 1, "PYTEST_ADDOPTS": "-k=-adamw]"}
    gpu_check("--emulated", "--report", tmp_path / "report.md", "golden", status=0, root=root, env=one_case)
    assert results_in(tmp_path / "report.md") == {"golden": "PASSED"}


def test_it_has_what_the_benchmark_reads(root, tmp_path):
    data = root.parent / "shared"
    tokenize = [root / "build/bin/lm-tokenize", "--tokenizer", data / "tokenizers/t5", "--output", tmp_path]
    subprocess.run([*tokenize, *data.glob("data/c4/*train*.json.gz")], check=True)
    assert (root / "configs/llama_1b.json").exists() and (root / "tests/bench/gpu_speed.py").exists()
    recipes = subprocess.run([root / "build/bin/lm-train", "--list_recipes"], capture_output=True, text=True)
    assert "galore_60m" in recipes.stdout and (root / "build/tests/gpu/shared-card.so").exists()


def leave_two_sources(folder):
    """nvcc takes minutes over the real kernels."""
    for path in [*folder.glob("*.c"), *folder.glob("*.cu")]:
        if path.name != "peak_flops.c":
            path.unlink()
    (folder / "clear.cu").write_text("__global__ void clear(float *x) { *x = 0; }\n")


def test_a_rebuild_compiles_what_changed_and_shows_errors(root, tmp_path):
    report, sources = tmp_path / "report.md", root / "kernels/cuda"
    tools = {"CUDACXX": cache_entry("CMAKE_CUDA_COMPILER"), "CUDAARCHS": 90}
    tools["LD_LIBRARY_PATH"] = cache_entry("NCCL_LIBRARY").rpartition("/")[0]
    tools["CPATH"] = cache_entry("NCCL_INCLUDE_DIR")
    tools["LMSUITE_CUDA_MODULE"] = root / "build/lib/lmsuite-cuda.so"  # so that it is loaded even without a driver

    def rebuild(status):
        log = gpu_check("--rebuild", "--report", report, "self-test", status=status, root=root, env=tools).stderr
        return log, set(re.findall(r"compiling kernels/cuda/(\S+)", section_of(report, "rebuild")))

    if not FULL:
        leave_two_sources(sources)
    log, compiled = rebuild(status=2)
    assert compiled == {path.name for path in [*sources.glob("*.c"), *sources.glob("*.cu")]}
    assert results_in(report) == {"rebuild": "PASSED"}
    once_loaded = "no GPU is visible|this machine has no NVIDIA driver" if FULL else ".* is not this version's"
    assert re.search(f"nothing was checked: ({once_loaded})", log)

    (sources / "added.h").write_text("\n")
    with open(sources / "peak_flops.c", "a") as file:
        file.write('#include "kernels/cuda/added.h"\n')
    assert rebuild(status=2)[1] == {"peak_flops.c"}
    (sources / "added.h").write_text("#error planted\n")
    assert rebuild(status=1)[1] == {"peak_flops.c"}
    assert results_in(report) == {"rebuild": "FAILED"} and "#error planted" in report.read_text()


def test_too_large_an_archive_is_refused(tmp_path):
    assert "must have under 50" in gpu_check("--pack", tmp_path / "check.tar", status=1).stderr
    assert not list(tmp_path.iterdir())
