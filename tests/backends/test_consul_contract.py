import pytest

from discovery.testing.contract import BackendContract
from tests.support.registries import real_registry


@pytest.fixture(scope="module")
def consul():
    with real_registry("consul") as server:
        yield server


class TestConsul(BackendContract):
    @pytest.fixture
    def url(self, consul):
        return consul.url


class TestConsulOverSharedQueries(BackendContract):
    """As a process that follows more services than it has connections for."""

    @pytest.fixture
    def url(self, consul):
        return f"{consul.url}?watches=0"
