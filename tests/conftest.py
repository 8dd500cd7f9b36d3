import contextlib
import os
import uuid

import pytest
from hypothesis import settings

import discovery
from tests.support import Process

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

pytest.register_assert_rewrite("discovery.testing.contract", "tests.faults.outages")

# A developer's own settings must not reach a test, nor a test their registry.
for variable in list(os.environ):
    if variable.startswith(("DISCOVERY_", "CONSUL_")):
        del os.environ[variable]


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DISCOVERY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    yield
    if default := discovery.set_default(None):
        default.close()


@pytest.fixture
def name():
    """A service of the test's own, so that tests can share a server."""
    return f"orders-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def me(name):
    return discovery.Registration(service_id=name, host="127.0.0.1", port=8001)


@pytest.fixture
def spawn():
    """Start a `Process` that ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *command, **options: stack.enter_context(Process(*command, **options))
