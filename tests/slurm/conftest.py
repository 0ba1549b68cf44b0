import os

import pytest
from support.slurm_cluster import Cluster, missing_programs
from support.slurm_site import Site


@pytest.fixture(scope="session")
def cluster():
    if missing := missing_programs():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {missing}: run scripts/setup.sh slurm")
    with Cluster() as started:
        started.start()
        yield started


@pytest.fixture
def site(cluster, tmp_path):
    yield Site(tmp_path, cluster)
    cluster.cancel_all()


@pytest.fixture
def login_node(tmp_path):
    """A site that needs no SLURM."""
    return Site(tmp_path)
