import pytest
from support.rank_faults import Injector


@pytest.fixture(scope="session")
def finished(small, tmp_path_factory):
    """The save_dir of a run with checkpoints 6 and 12. Tests that alter it take a copy."""
    save_dir = tmp_path_factory.mktemp("finished") / "run"
    small.train(save_dir, save_every=6)
    return save_dir


@pytest.fixture
def inject(tmp_path_factory):
    """A test that injects its faults with this fails unless every one of them has fired."""
    injector = Injector(tmp_path_factory.mktemp("fired"))
    yield injector
    assert not injector.never_fired()
