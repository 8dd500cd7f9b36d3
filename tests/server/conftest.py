import pytest

from tests.server.support import Http, unique
from tests.support.registries.native import Server


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server
        assert "Traceback" not in server.process.output


@pytest.fixture
def http(server):
    return Http(server)


@pytest.fixture
def name():
    return unique()
