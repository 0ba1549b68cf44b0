import os

import pytest
from support.method_runs import MethodRuns
from support.network import Network, Unavailable
from support.programs import SHARED
from support.rank_faults import Injector
from support.small_run import SmallRun

SKIPPED = 77

pytest.register_assert_rewrite("support.bad_gradient", "support.comparisons", "support.golden", "support.method_checks")
pytest.register_assert_rewrite("support.host_faults")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data, tokenizers and golden runs beside the checkout."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {SHARED}")
    return SHARED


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
