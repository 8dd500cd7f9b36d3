"""Wait for a condition, not for a fixed time."""

import time
from collections.abc import Callable
from typing import TypeVar

from discovery.errors import RegistryUnavailableError
from discovery.offloading import off_loop

T = TypeVar("T")


def wait_until(condition: Callable[[], T | None], timeout: float = 20.0, what: str = "") -> T:
    """Return the condition's first true value. A registry that is out of reach counts as not yet."""
    deadline = time.monotonic() + timeout
    while True:
        last: object
        try:
            if result := condition():
                return result
            last = result
        except RegistryUnavailableError as error:
            last = error
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or 'a condition'}; last saw {last!r}")
        time.sleep(0.01)


async def await_until(condition: Callable[[], T | None], timeout: float = 20.0, what: str = "") -> T:
    return await off_loop(wait_until, condition, timeout, what)
