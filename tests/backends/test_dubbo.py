import pytest

from discovery.testing.contract import BackendContract
from tests.support.registries import real_registry


@pytest.fixture(scope="module")
def server():
    with real_registry("dubbo") as server:
        yield server


class TestContract(BackendContract):
    @pytest.fixture
    def url(self, server):
        return server.url
