import pytest

from discovery.testing.contract import BackendContract
from tests.support.registries.native import Server


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


class TestNative(BackendContract):
    @pytest.fixture
    def url(self, server):
        return server.url
