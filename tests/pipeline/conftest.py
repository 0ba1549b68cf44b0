import pytest


@pytest.fixture(scope="session")
def finished(small, tmp_path_factory):
    """The save_dir of a run with checkpoints 6 and 12. Tests that alter it take a copy."""
    save_dir = tmp_path_factory.mktemp("finished") / "run"
    small.train(save_dir, save_every=6)
    return save_dir
