"""Runs the app's own callbacks, which may be coroutine functions, and may hang."""

import logging
import queue
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from discovery.scheduler import Scheduler

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

logger = logging.getLogger("discovery")

HealthCheck = Callable[[], object]
"""It fails by raising, by hanging, or by returning anything false other than None."""


def settle(result: object, loop: "AbstractEventLoop | None", timeout: float) -> object:
    """Await a callback's result if need be: on the app's loop, to which its connections belong."""
    if not isinstance(result, Awaitable):
        return result
    import asyncio

    bounded = asyncio.wait_for(result, timeout)
    if loop is None or loop.is_closed():
        return asyncio.run(bounded)
    return asyncio.run_coroutine_threadsafe(bounded, loop).result(timeout + 0.5)


class Health:
    def __init__(self, check: HealthCheck | None, timeout: float) -> None:
        self._check = check
        self._timeout = timeout
        # A few threads, so that one call that never returns does not fail the app for good.
        self._scheduler = Scheduler("health", max_threads=4)
        self.passing: bool | None = None if check else True
        """The last outcome; None before the first."""

    def probe(self, loop: "AbstractEventLoop | None") -> bool:
        if not (check := self._check):
            return True
        outcome: queue.Queue[str | None] = queue.Queue()

        def run() -> None:
            try:
                result = settle(check(), loop, self._timeout)
                outcome.put(None if result is None or result else f"it returned {result!r:.80}")
            except Exception as error:
                outcome.put(f"it raised {error!r:.200}")

        task = self._scheduler.call_soon(run)
        try:
            problem = outcome.get(timeout=self._timeout)
        except queue.Empty:
            task.cancel()
            problem = f"it took over {self._timeout:g} s"
        if problem and self.passing is not False:
            logger.warning("the health check fails: %s", problem)
        elif not problem and self.passing is False:
            logger.info("the health check passes")
        self.passing = not problem
        return self.passing

    def close(self) -> None:
        self._scheduler.close(timeout=0.2)
