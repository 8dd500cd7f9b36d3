"""What a hook needs to know of the server that runs its app."""

import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from discovery.lifecycle.keeper.wire import Master
from discovery.lifecycle.ports import Bound
from discovery.lifecycle.signals import STOP_SIGNALS

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Server:
    master: Master | None = None
    """None if this process is the whole server."""
    signals: Sequence[int] = STOP_SIGNALS
    """Those that stop this process, and can be held back."""
    loop: "AbstractEventLoop | None" = None
    tls = False
    hangs_up = False
    """It closes each connection after one response, and sends no header to say so."""
    grace = float("inf")
    """Seconds after a stop signal at which its master kills this process."""

    def listeners(self) -> list[Bound] | None:
        """None until it serves; empty if it does so on no TCP port."""
        raise NotImplementedError

    def apps(self) -> Sequence[object] | None:
        """What it calls, if that can be seen."""
        return None

    @property
    def closed(self) -> bool:
        """It has stopped in a process that goes on."""
        return False

    def when_serving(self, start: Callable[[], bool]) -> None:
        """Call `start` on the server's thread once its signal handlers are in place, until it succeeds."""
        if not self.loop:
            start()
        elif not self.closed and (self.listeners() is None or not start()):
            self.loop.call_later(0.03, self.when_serving, start)

    def on_chained(self) -> None:
        """Stop signals are held back from now on."""

    def on_drain(self) -> None:
        """Nothing should end this worker before the drain is over: none would replace it."""


class Stack:
    """The calls in progress on this thread. They show a server for certain, which open ports do not."""

    def __init__(self) -> None:
        self._frames: list[tuple[str, FrameType]] = []
        frame = sys._getframe().f_back
        while frame:
            self._frames.append((str(frame.f_globals.get("__name__")), frame))
            frame = frame.f_back

    def within(self, *modules: str) -> bool:
        return any(self._in(modules))

    def values(self, name: str, *modules: str) -> Iterator[Any]:
        """The local variables of that name in those modules or packages, innermost first."""
        return (frame.f_locals[name] for frame in self._in(modules) if name in frame.f_locals)

    def value(self, name: str, *modules: str) -> Any:
        return next(self.values(name, *modules), None)

    def _in(self, modules: Sequence[str]) -> Iterator[FrameType]:
        prefixes = tuple(f"{module}." for module in modules)
        return (frame for name, frame in self._frames if f"{name}.".startswith(prefixes))


def running_loop() -> "AbstractEventLoop | None":
    asyncio = sys.modules.get("asyncio")
    return asyncio._get_running_loop() if asyncio else None
