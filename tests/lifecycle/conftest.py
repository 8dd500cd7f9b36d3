import contextlib

import pytest

from discovery import Discovery
from tests.support.registries.native import Server
from tests.support.rolling import App, Watcher


@pytest.fixture(scope="package")
def registry():
    with Server() as server:
        yield server


@pytest.fixture
def caller(registry):
    with Discovery(registry.url, retries=0, disk_cache=False) as discovery:
        yield discovery


@pytest.fixture
def watcher(caller, name):
    return Watcher(caller, name)


@pytest.fixture
def launch(registry, name):
    """Start an `App` that ends with the test. Keyword arguments in capitals are its variables."""

    def start(command, url=registry.url, **options):
        env = {key: options.pop(key) for key in list(options) if key.isupper()}
        quick = {"DISCOVERY_DRAIN": 1, "DISCOVERY_HEALTH_INTERVAL": 0.2}
        return stack.enter_context(App(command, url, name, quick | env, **options))

    with contextlib.ExitStack() as stack:
        yield start
