import pytest

from tests.rig.node import Tps


@pytest.fixture
def size(request):
    """Chooses between the short form and the full one."""
    return lambda short, full: full if request.config.getoption("--full") else short


@pytest.fixture
def tps():
    with Tps() as running:
        yield running
