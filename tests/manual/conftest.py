import pytest
from support.manual import Checkout


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)
