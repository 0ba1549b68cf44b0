"""lm-shard's memory and reading, and training on a dataset of C4's size."""

import json
import re
import resource

import pytest
from support.programs import is_sanitized, refused, run
from support.results import update_metrics
from support.sampling import sample
from support.sparse_c4 import DOCUMENTS, LENGTH, SHARDS, TOKENS, SparseC4, measured_run
from support.token_files import END, contents, random_tokens, read_ids, shard, write_bare

SANITIZED = is_sanitized()  # then memory is not the program's
MIB = 1 << 20


def least_memory(*arguments):
    """In MiB, as the refusal names it."""
    line = refused("lm-shard", "--memory", "1M", *arguments, saying=["--memory: 1.0 MiB is too little"])
    return int(re.search(r"at least (\d+)M", line)[1])


def few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))


@pytest.mark.parametrize("mean_length", sample([8, 480], 2))
def test_memory_stays_under_its_bound_and_changes_no_byte(tmp_path, mean_length):
    """One document is larger than the bound. So are the offsets, where documents are short."""
    tokens = random_tokens(32_000_000, mean_length)
    tokens[1000:16_000_000] %= END
    options = ["--eos_token_id", END, "--shard_tokens", "10M", write_bare(tmp_path / "in.bin", tokens)]
    least = least_memory("--output", tmp_path / "least" / "x.h5", *options)
    for name, memory, launch in [("least", least, {"preexec_fn": few_descriptors}), ("ample", 2000, {})]:
        summary = shard("--output", tmp_path / name / "x.h5", "--memory", f"{memory}M", *options, **launch)
        assert SANITIZED or summary["max_memory"] <= memory * MIB
    assert SANITIZED or least < 32
    assert contents(tmp_path / "least") == contents(tmp_path / "ample")
    assert (summary["tokens"], summary["documents"]) == (len(tokens), (tokens == END).sum())


def test_indexed_inputs_are_read_once_and_the_scratch_once(tmp_path):
    tokens = random_tokens(20_000_000, 480)
    shard("--output", tmp_path / "in.h5", "--eos_token_id", END, write_bare(tmp_path / "bare.bin", tokens))
    arguments = ["--output", tmp_path / "out.h5", tmp_path / "in.h5"]
    _, read = measured_run("lm-shard", "--memory", f"{least_memory(*arguments) + 8}M", *arguments)
    assert 2 * tokens.nbytes < read < 2.2 * tokens.nbytes
    before, after = (sorted(d.tobytes() for d in read_ids(tmp_path / name)[0]) for name in ("in.h5", "out.h5"))
    assert before == after


@pytest.fixture(scope="module")
def c4(tmp_path_factory):
    return SparseC4(tmp_path_factory.mktemp("c4"))


@pytest.mark.parametrize("layout", ["pad", "pack", "stream"])
def test_training_on_c4_starts_and_resumes_in_little_memory_and_reading(small, c4, tmp_path, layout):
    options = {"data_path": c4.path, "layout": layout, "seed": 7, "total_batch_size": 4, "max_length": 48}
    firsts = c4.prepare_rows(layout, 48, 7, range(12))
    for update in (1, 2):
        log, read = measured_run("lm-train", *small.arguments(tmp_path, options | {"stop_after": update}), status=75)
        assert ("resuming from" in log) == (update == 2)
        assert read < 20 * MIB, "9 KiB a shard, and no part of the offsets that grows with them"
        assert SANITIZED or update_metrics(tmp_path)[-1]["max_memory"] < 200e6

    # The third update shows that it reads the very token that lies there.
    far = max(firsts[8:]) + 1
    assert far > 1 << 32
    c4.write_token(far, 999)
    log = small.train(tmp_path, status=2, **options).stderr
    c4.write_token(far, 0)
    assert f"document {far // LENGTH} (counting from 0): id 999" in log


def test_documents_are_found_around_2_to_the_31_and_32(c4):
    info = json.loads(run("lm-shard", "info", "--json", c4.path).stdout)
    assert (info["documents"], info["tokens"], info["shards"]) == (DOCUMENTS, TOKENS, SHARDS)
    # In tokens, in bytes of tokens, and in bytes of offsets.
    for mark in [1 << 30, 1 << 31, 1 << 32, (1 << 28) * LENGTH + 1, TOKENS - 5000]:
        c4.write_offsets_near([mark // LENGTH])
        for i in range(3):
            c4.write_token(mark - 1 + i, 11 + i)
        shown = json.loads(run("lm-shard", "show", "--json", c4.path, mark // LENGTH).stdout)
        assert shown["first_token"] == mark - mark % LENGTH
        assert shown["ids"] == [0] * (mark % LENGTH - 1) + [11, 12, 13] + [0] * (LENGTH - mark % LENGTH - 2)
