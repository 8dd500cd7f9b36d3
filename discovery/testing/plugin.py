"""Pytest fixtures for apps that use discovery. Every pytest run loads this, so it imports nothing more."""

import itertools
from collections.abc import Iterator

import pytest

from discovery.facade import Discovery
from discovery.settings import Settings

_numbers = itertools.count()


@pytest.fixture
def memory_discovery() -> Iterator[Discovery]:
    """An empty `memory://` registry, in place of the process's default `Discovery` and of every app's own.

    It reads no configuration and no disk cache.
    """
    from discovery.lifecycle.defaults import substitute

    with (
        Discovery(f"memory://test-{next(_numbers)}", settings=Settings()) as discovery,
        substitute(discovery),
    ):
        yield discovery
