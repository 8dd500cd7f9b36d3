import pytest

from discovery.testing.contract import BackendContract


class TestMemory(BackendContract):
    @pytest.fixture
    def url(self):
        return "memory://contract"
