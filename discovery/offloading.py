"""Runs a call that may wait without blocking the event loop.

Not on the loop's own executor: a frozen registry would fill its few threads, which the app needs too.
"""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    import asyncio

P = ParamSpec("P")
T = TypeVar("T")

MAX_THREADS = 512
"""For each event loop. Further calls wait their turn."""

_turns: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]" = (
    weakref.WeakKeyDictionary()
)


async def off_loop(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Each call has a thread of its own, which is gone when the call returns."""
    import asyncio  # slow to import, and already loaded wherever this runs

    loop = asyncio.get_running_loop()
    turns = _turns.get(loop) or _turns.setdefault(loop, asyncio.Semaphore(MAX_THREADS))
    outcome: asyncio.Future[T] = loop.create_future()

    def finish(settle: Callable[[Any], None], value: object) -> None:
        thread.join()
        turns.release()
        if not outcome.cancelled():
            settle(value)

    def run() -> None:
        result: tuple[Callable[[Any], None], object]
        try:
            result = outcome.set_result, function(*args, **kwargs)
        except BaseException as error:
            result = outcome.set_exception, error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(finish, *result)

    thread = threading.Thread(
        target=contextvars.copy_context().run, args=[run], name="discovery-async", daemon=True
    )
    await turns.acquire()
    try:
        thread.start()
    except RuntimeError:
        turns.release()
        raise
    return await outcome
