"""On the device too, stopping changes no bit."""

from support.cuda_target import on_targets
from support.device_runs import CASES, check_resume, options_for


@on_targets("shape, dtype", CASES, sample=[("tiled", "float16")], both_orders=False)
def test_stop_and_resume_gives_the_same_bits(target, shape, dtype, small, tmp_path):
    check_resume(small, tmp_path, options_for(shape, dtype, tmp_path) | {"prefix": target.prefix()})
