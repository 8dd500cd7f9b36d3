import pytest

from discovery.testing.contract import BackendContract
from tests.support.registries import real_registry


@pytest.fixture(scope="module")
def server():
    with real_registry("eureka") as server:
        yield server


@pytest.fixture
def url(server):
    return f"{server.url}?poll=0.05"


class TestEureka(BackendContract):
    pass
