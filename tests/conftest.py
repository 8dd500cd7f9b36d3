import contextlib
import os

import pytest
from hypothesis import settings

import discovery
from tests.support import Process

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

pytest.register_assert_rewrite("discovery.testing.contract", "tests.faults.outages")

# A developer's own settings must not reach a test, nor a test their registry.
for name in list(os.environ):
    if name.startswith(("DISCOVERY_", "CONSUL_")):
        del os.environ[name]


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DISCOVERY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    yield
    if default := discovery.set_default(None):
        default.close()


@pytest.fixture
def spawn():
    """Start a `Process` that ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *command, **options: stack.enter_context(Process(*command, **options))
