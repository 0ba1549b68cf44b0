"""Each of the emulator's checks passes what is right and stops what is wrong. The programs are in cases/."""

import subprocess

import pytest
from support import emulated

WRONG = "wrong result"
RACE = "race between streams"
UNCHECKED = {"races": "ignore"}
EARLY = {"streams": "early"}

# case: (fault, what stderr then holds[, knobs])
FAULTS = {
    "barrier": [
        ("no_first", "race in shared memory"),
        ("no_first", WRONG, UNCHECKED),
        ("no_second", "which another warp, with no __syncthreads since, has"),
        ("early_exit", "divergent barrier: 63 threads wait at threads.cu"),
        ("two_barriers", "divergent barrier: some threads wait at"),
        ("unwritten", WRONG),
    ],
    "warp": [
        ("exited", "names lanes 0x00000080, which have exited"),
        ("missing", "names lanes 0x00000080, which never come"),
        ("other_operation", "divergent warp"),
        ("no_syncwarp", "which another lane, with no __syncwarp since, has written"),
        ("short_warp", "names lanes that the block lacks"),
        ("narrow_mask", "reads lane 1, which is outside mask"),
    ],
    "sums": [
        ("two_blocks", "which another block has written"),
        ("two_warps", "race in global memory"),
    ],
    "global_memory": [
        ("host_argument", "copy_kernel: argument 2 is a host pointer"),
        ("host_member", "goes through a host pointer"),
        ("misaligned", "misaligned address"),
        ("overrun", "thread (31, 0, 0): a write of 16 bytes"),
        ("underrun", "outside every live allocation"),
        ("freed", "outside every live allocation"),
        ("host_touches", "host code touched device memory"),
    ],
    "far_rows": [("narrow_index", "outside every live allocation")],
    "shared_memory": [
        ("dynamic_unwritten", WRONG),
        ("inlined_unwritten", WRONG),
        ("dynamic_overrun", "offset 128, overruns the 128 bytes of dynamic shared memory"),
        ("static_overrun", "global-buffer-overflow"),
        ("local_overrun", "stopped in shared_kernel<32>, block (0, 0, 0), thread (3, 0, 0)"),
    ],
    "limits": [
        ("empty_grid", "a grid of 0 x 1 x 1\ncudaErrorInvalidConfiguration"),
        ("grid_height", "a grid of 1 x 65536 x 1"),
        ("threads", "a block of 32 x 33 x 1"),
        ("block_depth", "a block of 1 x 1 x 65"),
        ("bounds", "97 threads, but its launch bounds allow 96"),
        ("no_opt_in", "but it may have 48128\ncudaErrorInvalidValue"),
        ("opt_in_limit", "a block can opt in to 101376"),
        ("past_opt_in", "but it may have 100352"),
        ("parameters", "32765 bytes of parameters"),
        ("", "cudaErrorNoKernelImageForDevice", {"capability": "7.5"}),
    ],
    "async_copies": [
        ("no_commit", WRONG, UNCHECKED),
        ("short_wait", WRONG, UNCHECKED),
        ("short_wait", "race in shared memory"),
        ("no_wait", "a copy_async that it never waited for"),
        ("no_barrier", "race in shared memory"),
        ("from_shared", "is outside global memory"),
        ("to_global", "is outside shared memory"),
        ("source_overrun", "is outside global memory"),
        ("target_overrun", "is outside shared memory"),
        ("misaligned_target", "is misaligned for 16 bytes"),
        ("misaligned_source", "is misaligned"),
    ],
    "matrix_loads": [
        ("global_rows", "is outside shared memory"),
        ("misaligned", "is misaligned for 16 bytes"),
        ("two_lines", "divergent warp: load_matrices at instructions.cu"),
    ],
    "two_streams": [
        *[(fault, RACE, knobs) for fault in ("no_fork", "early_record", "overlap") for knobs in ({}, EARLY)],
        ("no_join", WRONG),
        ("no_join", RACE, EARLY),
        ("leak", "leaked: 1 events"),
        ("dead_event", "cudaErrorInvalidResourceHandle"),
    ],
    "pinned_copies": [
        ("reused_early", WRONG),
        ("earlier_event", WRONG),
        ("one_query", WRONG),
        ("leak", "leaked: 1 pinned allocations"),
        ("freed_twice", "not the start of a live pinned allocation"),
    ],
    "rectangles": [
        ("narrow_pitch", "cudaErrorInvalidPitchValue"),
        ("huge_pitch", "cudaErrorInvalidPitchValue"),
        ("overrun", "not inside one live allocation"),
        ("direction", "does not fit a copy from pageable to device"),
        ("host_fill", "a host pointer"),
        ("default_stream", "the default stream is not emulated"),
        ("overlap", "the source and the target of a copy overlap"),
    ],
    "full_memory": [
        ("error_left", "cudaErrorMemoryAllocation"),
        ("other_device", "device 1 is current, but this process has used device 0"),
    ],
    "matmuls": [
        *[(fault, "no matmul has types") for fault in ("mixed_inputs", "output_type", "scale_type", "tf32_of_bf16")],
        ("", "CUBLAS_STATUS_NOT_SUPPORTED", {"capability": "7.5"}),
        ("leading_dimension", "A has 11 rows, 13 columns and leading dimension 10\nCUBLAS_STATUS_INVALID_VALUE"),
        ("shape", "the shapes do not fit"),
        ("attribute_size", "has 8 bytes, not 4"),
        ("alignment", "A is not aligned to the 32 bytes"),
        ("row_alignment", "the leading dimension of A is less aligned than the heuristic was told"),
        ("workspace_alignment", "the workspace is not aligned"),
        ("workspace_size", "but the algorithm needs 1024"),
        ("other_problem", "found for another problem"),
        ("host_pointer", "B is a host pointer"),
        ("overrun", "B is not inside one live allocation"),
        ("in_place", "overlaps an input"),
        ("any_reduction", WRONG),
        ("leak", "leaked: 4 cuBLASLt descriptors"),
    ],
    "sum_order": [("", WRONG, {"sums": "varied"})],
    "solver": [
        ("short_work", "a workspace of 65547 values, but it needs 65548\ncuSOLVER's status 3"),
        ("work_overrun", "the workspace is not inside one live allocation"),
        ("indices", "the indices are not 1 <= il <= iu <= n"),
        ("leading_dimension", "A has 2 rows, 2 columns and leading dimension 1"),
        ("wide_q", "the sizes are not 0 <= k <= n <= m"),
        ("host_info", "info is a host pointer"),
        ("device_count", "meig is not a host pointer"),
        ("short_values", "W is not inside one live allocation"),
        ("overlap", "W overlaps the workspace"),
        ("not_a_number", "an input is not finite"),
        ("unasked_vector", WRONG),
        ("no_stream", "the default stream is not emulated"),
        ("leak", "leaked: 1 cuBLAS and cuSOLVER handles"),
    ],
    "double_gemm": [
        ("late_stream", "without a workspace, set after the stream"),
        ("leading_dimension", "B has 2 rows, 2 columns and leading dimension 1"),
        ("device_scalar", "alpha or beta is a device pointer"),
        ("in_place", "C overlaps A"),
    ],
    "all_reduce": [
        *[(fault, "mismatched collectives") for fault in ("count", "type", "order", "grouping")],
        ("one_device", "Duplicate GPU detected"),
        ("never_starts", "waits for rank 1, which never comes", {"patience": 0}),
        ("leaves", "would never return"),
        ("host_pointer", "a buffer is a host pointer"),
        ("overrun", "not inside one live allocation"),
        ("open_group", WRONG),
        ("unordered", RACE),
    ],
    "spoilt_group": [("no_such_root", "invalid argument")],
    "split": [
        ("outstanding", "the parent has a collective outstanding"),
        ("color", "color -2"),
        *[(fault, "collectives have no order") for fault in ("two_streams", "one_group")],
        ("order", "would never return", {"patience": 1}),
    ],
    "rooted": [
        *[(fault, "mismatched collectives") for fault in ("kind", "root")],
        ("no_such_root", "root 2 of 2 ranks"),
        ("overlap", "two collectives of a group"),
        *[(fault, RACE) for fault in ("early_read", "early_write")],
    ],
}


def run_case(*arguments, **knobs):
    command = [*emulated.prefix(**knobs), emulated.FOLDER / "emulator-cases", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def output_of(*arguments, **knobs):
    result = run_case(*arguments, **knobs)
    assert result.returncode == 0 and result.stderr == "", result
    return result.stdout.splitlines()


@pytest.mark.parametrize("knobs", [{}, {"order": "reverse", **EARLY}], ids=str)
def test_right_programs_pass(knobs):
    cases = output_of()
    assert set(cases) > set(FAULTS)
    for case in cases:
        output_of(case, **knobs)


ROWS = [(case, fault, saying, dict(*knobs)) for case, rows in FAULTS.items() for fault, saying, *knobs in rows]


@pytest.mark.parametrize("case, fault, saying, knobs", ROWS, ids=[f"{row[0]}-{row[1]}" for row in ROWS])
def test_a_fault_shows(case, fault, saying, knobs):
    result = run_case(case, fault, **knobs)
    assert result.returncode in (1, emulated.FAULT) and saying in result.stderr, result.stderr


def test_threads_and_blocks_run_in_either_order():
    assert output_of("order") == ["23059"]
    assert output_of("order", order="reverse") == ["0"]


@pytest.mark.parametrize(
    "knobs, unseen",
    [
        ({"failing_launch": 2}, 3),
        ({"failing_launch": 2, **EARLY}, 1),
        ({"failing_launch": 2, "failing_rank": 1}, 5),
        ({"failing_launch": 4}, 5),
    ],
)
def test_a_failure_shows_once_its_launch_has_run_and_then_stays(knobs, unseen):
    assert output_of("launches", **knobs) == ["cudaSuccess"] * unseen + ["cudaErrorIllegalAddress"] * (5 - unseen)


def test_devices():
    name = "emulator on the CPU, not a GPU"
    assert output_of("devices", devices=1)[1:] == [f"{name}: 0, 8.6, 99"]
    assert output_of("devices", visible="3,1,9,2", capability="8.0")[1:] == [f"{name}: {i}, 8.0, 163" for i in (3, 1)]
    assert output_of("devices", visible="", driver=99000) == ["cudaErrorNoDevice -1 99000"]
    for driver in (0, 11080):
        assert output_of("devices", driver=driver) == [f"cudaErrorInsufficientDriver -1 {driver}"]


def test_a_misspelt_setting_is_refused():
    result = run_case("order", order="backward")
    assert result.returncode == emulated.FAULT and "not forward or reverse" in result.stderr


def test_the_trace_follows_the_calls(tmp_path):
    output_of("two_streams", trace=tmp_path / "trace")
    events = emulated.read_trace(tmp_path / "trace")
    assert " ".join(f"{e['event']}{e.get('stream', '')}" for e in events) == (
        "stream1 stream2 allocate copy1 launch1 record1 order2 launch2 launch1 record2 order1 copy1 wait1 "
        "ran ran ran launch2 wait2 ran wait0 free"
    )
    assert events[3] == {"event": "copy", "stream": 1, "from": "pageable", "to": "device", "bytes": 256}
    assert events[4]["name"] == "double_kernel"
    assert [e["bytes"] for e in events if e["event"] == "ran"] == [128, 128, 128, 256]
    assert [e["blocked"] for e in events if e["event"] == "wait"] == [True, True, False]
