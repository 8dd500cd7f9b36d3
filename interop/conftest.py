"""Runs against real Java peers: `make interop`."""

import contextlib

import pytest

from tests.conftest import isolated, spawn  # noqa: F401
from tests.support.java import start_java

# A first run downloads a peer's libraries, and Spring's caches turn over only every half minute.
TIMEOUT_SECONDS = 900


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(TIMEOUT_SECONDS))


@pytest.fixture
def java(keep):
    """As `start_java`, for a process that ends with the test."""
    return lambda *arguments, **options: keep(start_java(*arguments, **options))


@pytest.fixture
def keep():
    """Enter a context manager until the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context
