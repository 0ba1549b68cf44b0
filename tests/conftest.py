import gc
import hashlib
import os
from pathlib import Path

import pytest
from support.method_runs import MethodRuns
from support.network import Network, Unavailable
from support.programs import SHARED
from support.rank_faults import Injector
from support.small_run import SmallRun

SKIPPED = 77
GPL_3_SHA256 = "3972dc9744f6499f0f9b2dbf76696f2ae7ad8af9b23dde66d6af86c9dfb36986"

pytest.register_assert_rewrite("support.bad_gradient", "support.comparisons", "support.golden", "support.method_checks")
pytest.register_assert_rewrite("support.host_faults")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: scripts/test.sh --quick runs it, if tests/CMakeLists.txt lists its file")


def pytest_sessionstart():
    """PyTorch's import makes many lasting objects, which the garbage collector would search again and again."""
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session")
def shared():
    """The folder of real data, tokenizers and golden runs beside the checkout."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def real_text():
    """The bytes of the GPL, version 3, on which the golden runs were recorded. Linux systems have a copy of it."""
    for path in [Path("/usr/share/common-licenses/GPL-3"), *Path("/usr/share/licenses").glob("*/COPYING*")]:
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == GPL_3_SHA256:
            return path.read_bytes()
    return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs /usr/share/common-licenses/GPL-3")


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return SmallRun(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def runs(small, tmp_path_factory):
    return MethodRuns(small, tmp_path_factory)


@pytest.fixture
def network():
    with Network() as hosts:
        try:
            hosts.start()
        except Unavailable as cause:
            pytest.skip(f"needs four hosts in network namespaces: {cause}")
        yield hosts


@pytest.fixture
def inject(tmp_path_factory):
    """A test that injects its faults with this fails unless every one of them has fired."""
    injector = Injector(tmp_path_factory.mktemp("fired"))
    yield injector
    assert not injector.never_fired()


def pytest_sessionfinish(session, exitstatus):
    """CTest shows a file with any skipped test as skipped."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus == 0 and reporter.stats.get("skipped"):
        session.exitstatus = SKIPPED
