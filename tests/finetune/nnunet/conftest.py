import pytest

from tests.finetune.nnunet.releases import Releases


@pytest.fixture
def releases(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Releases() as server:
        yield server
