"""lm-train --self_test, the start-up check and the choice of device, on a machine that shows no GPU."""

import re

from support.programs import refused, run
from support.rank_faults import Fault, errors, with_faults


def test_the_cpu_passes_on_two_ranks_with_no_other_option():
    result = run("lm-train", "--self_test", "--dtype", "bfloat16", "--threads", 1, ranks=2)
    passed, _, total = result.stdout.split()[:3]
    assert passed == total and int(total) > 80 and "on 2 x cpu" in result.stdout
    assert "--device auto chose the CPU" in result.stderr


def test_exchanges_between_two_nodes_of_unequal_size():
    """MPICH then has other algorithms, in which a root need not lead its node. Other MPIs ignore the variable."""
    arguments = ["--self_test", "--self_test_only", "collectives", "--threads", 1]
    assert run("lm-train", *arguments, ranks=3, env={"MPIR_CVAR_NUM_CLIQUES": "2"}).stdout.startswith("15 of 15 checks")


def test_checks_are_chosen_by_name_and_none_is_an_error():
    assert run("lm-train", "--self_test", "--self_test_only", "rope, head of 52").stdout.startswith("3 of 3 checks")
    refused("lm-train", "--self_test", "--device", "cpu", "--self_test_only", "ropes", saying=["'ropes'"])
    refused("lm-train", "--self_test", "--tf32", saying=["--tf32", "leave it out"])
    refused("lm-train", "--self_test", "false", saying=["--data_path is missing"])


def test_cuda_without_a_gpu_is_refused_with_the_remedy(small, finished, tmp_path):
    saying = ["--device cuda", "--device cpu"]
    refused("lm-train", "--self_test", "--device", "cuda", saying=saying)
    refused("lm-eval", "--checkpoint", finished, "--data_path", small.validation, "--device", "cuda", saying=saying)
    small.refuse(tmp_path / "run", saying=saying, device="cuda", ranks=2)
    assert not (tmp_path / "run").exists()


def test_a_module_that_is_missing_or_something_else_is_named(small, tmp_path):
    (tmp_path / "text.so").write_text("not a library")
    for name, cause in (("absent.so", "is missing"), ("text.so", "cannot load")):
        env = {"LMSUITE_CUDA_MODULE": str(tmp_path / name)}
        small.refuse(tmp_path / "run", saying=[name, cause, "--device auto"], env=env)


def test_a_wrong_all_reduce_between_cpus_stops_the_start(small, tmp_path):
    prefix = with_faults(Fault(1, "check", 1, "spoil"))
    (error,) = errors(small.train(tmp_path / "run", ranks=2, prefix=prefix, status=1).stderr)
    assert re.search(r"rank 0 on \S+: cpu .* failed the start-up check: all-reduce", error)
    assert not (tmp_path / "run").exists()
