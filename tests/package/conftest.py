import pytest
from support.installing import install


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """What `cmake --install` made, after a move."""
    folder = tmp_path_factory.mktemp("install")
    install(folder / "first place")
    return (folder / "first place").rename(folder / "it's [the] $install")
