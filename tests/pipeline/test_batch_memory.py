"""--optimizer_batch_memory: the width of the optimizer's batches changes no bit on a CPU, and follows the memory."""

import json

import pytest
from support import emulated
from support.comparisons import check_same_bits
from support.methods import METHODS
from support.programs import run
from support.results import saved_settings
from support.sampling import in_turn

ALL_BF16 = {"dtype": "bfloat16", "master_weights": "false", "state_dtype": "bfloat16"}
MIB = 1 << 20


WIDTHS = [("fp32", "1M"), ("bf16", "1G"), ("fp32", "1G"), ("bf16", "1M")]


@pytest.mark.parametrize(("name", "storage", "width"), [(name, *rest) for name, rest in in_turn(METHODS, *WIDTHS)])
def test_the_width_changes_no_bit_on_a_cpu(name, storage, width, runs):
    """The least width holds only some of this model's matrices."""
    options = {"model": {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 275}}
    options |= ALL_BF16 if storage == "bf16" else {}
    check_same_bits(runs.train(name, **options, optimizer_batch_memory=width), runs.train(name, **options))


def plan(*arguments):
    return json.loads(run("lm-train", "--plan", "--json", "--device=cuda", *arguments).stdout)


def test_a_gpu_s_batches_are_wide_but_narrow_per_layer_and_give_way_to_the_micro_batch():
    muon = ["--model_config=llama_1b", "--optimizer=muon", "--batch_size=1"]
    wide, least = plan(*muon, "--device_memory=80G"), plan(*muon, "--device_memory=80G", "--optimizer_batch_memory=0")
    assert wide["memory"]["workspace"] == 512 * MIB > 10 * least["memory"]["workspace"] > 0
    assert plan(*muon, "--per_layer")["memory"]["workspace"] == 64 * MIB
    assert wide["largest_batch_size"] == least["largest_batch_size"]
    just_enough = (80 << 30) - least["available_memory"] + least["memory"]["total"]
    tight = plan(*muon, f"--device_memory={just_enough + 200 * MIB}")
    assert tight["fits"] and least["memory"]["workspace"] < tight["memory"]["workspace"] < 512 * MIB


def test_adamw_in_bf16_needs_no_fp32_copies():
    narrow = [f"--{name}={value}" for name, value in ALL_BF16.items()]
    assert plan("--model_config=llama_7b", *narrow)["memory"]["workspace"] == 0


def test_a_resumed_run_keeps_a_gpu_s_width_and_not_a_cpu_s(small, tmp_path):
    on_gpu = {"prefix": emulated.prefix(races="ignore")}
    jobs = [
        ({}, 0),
        (on_gpu | {"per_layer": "true"}, 64 * MIB),
        (on_gpu, 512 * MIB),
        (on_gpu | {"optimizer_batch_memory": "2M"}, 2 * MIB),
        (on_gpu, 2 * MIB),
    ]
    one_row = {"total_batch_size": 1, "max_length": 8, "grad_clipping": 0}
    for update, (changes, width) in enumerate(jobs, 1):
        log = small.train(tmp_path, status=75, stop_after=update, **one_row, **changes).stderr
        assert saved_settings(tmp_path)["options"]["optimizer_batch_memory"] == width
        assert ("--optimizer_batch_memory is lowered to 2.0 MiB" in log) == (update == len(jobs))
