import pytest

from dicomnode.fetch import archive


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(archive, "RETRY_DELAYS_S", (0.01,))
