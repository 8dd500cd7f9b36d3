"""Holds a stop signal back while the app drains, then hands it to the handler that was there before."""

import _thread
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
ECHO_SECONDS = 2.0


class SignalChain:
    """Install it on the main thread, after the server's and the user's handlers; elsewhere it does nothing.

    `drain(fatal)` runs on a thread of its own; `fatal` says that the next handler waits for no request.
    With `echoes`, a master may repeat a signal that its whole group received, which is not a second one.
    """

    def __init__(
        self,
        signals: Iterable[int],
        drain: Callable[[bool], object],
        *,
        loop: "AbstractEventLoop | None" = None,
        echoes: bool = False,
    ) -> None:
        self._drain: Callable[[bool], object] | None = drain
        self._echoes = echoes
        self._pid = os.getpid()
        self._since = 0.0
        self._previous: dict[int, Any] = {}
        self._relay: _WakeupRelay | None = None
        self.received: int | None = None
        self.hurry = threading.Event()
        """Set by a second signal."""
        with contextlib.suppress(ValueError):  # not the main thread
            for number in signals:
                if (previous := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    self._previous[number] = previous
                    signal.signal(number, self._handle)
            if loop and (held := {n for n, each in self._previous.items() if _belongs_to(loop, each)}):
                self._relay = _WakeupRelay(loop, held)

    @property
    def kills(self) -> bool:
        """Whether the signal that is being held will end the process with no exit handlers."""
        return self._previous.get(self.received or 0) is signal.SIG_DFL

    def remove(self) -> None:
        """Signals pass straight through from now on. One that is being held is still delivered."""
        if self.received is not None:
            return
        self._drain = None
        with contextlib.suppress(ValueError):
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._handle and not self._relay:
                    signal.signal(number, previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # This interrupts any code, gevent's hub included, so it takes no lock and never waits.
        if self._drain is None or os.getpid() != self._pid:
            self._pass_on(number, frame)
        elif self.received is None:
            self.received, self._since = number, time.monotonic()
            _thread.start_new_thread(self._hold, (number, self._drain))
        elif self._echoes and self._is_echo(number):
            self._echoes = False
        else:
            _thread.start_new_thread(self.hurry.set, ())

    def _is_echo(self, number: int) -> bool:
        """A master passes SIGINT on as another signal, and any other as itself."""
        passed_on = number != signal.SIGINT and self.received in (number, signal.SIGINT)
        return passed_on and time.monotonic() < self._since + ECHO_SECONDS

    def _hold(self, number: int, drain: Callable[[bool], object]) -> None:
        try:
            drain(self._previous[number] in (signal.SIG_DFL, signal.default_int_handler))
        finally:
            # A handler must run on the main thread, which only a signal reaches.
            self._drain = None
            if sys.platform == "win32":
                signal.raise_signal(number)
            else:
                os.kill(self._pid, number)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous[number]
        if previous is signal.SIG_DFL:
            signal.signal(number, previous)
            signal.raise_signal(number)
            os._exit(128 + number)  # the kernel spares process 1
        previous(number, frame)
        if self._relay and os.getpid() == self._pid:
            self._relay.deliver(number)


def _belongs_to(loop: "AbstractEventLoop", handler: object) -> bool:
    """Whether `loop.add_signal_handler` installed it: uvloop's is a method, asyncio's a function."""
    module = getattr(handler, "__module__", None)
    return getattr(handler, "__self__", None) is loop or module == "asyncio.unix_events"


class _WakeupRelay:
    """An event loop learns of signals from the wake-up descriptor, so this stands between the two."""

    def __init__(self, loop: "AbstractEventLoop", held: set[int]) -> None:
        self._held = held
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._onward = signal.set_wakeup_fd(self._writer.fileno())
        loop.add_reader(self._reader, self._forward)

    def deliver(self, number: int) -> None:
        if number in self._held:
            self._send(bytes([number]))

    def _forward(self) -> None:
        self._send(bytes(number for number in self._reader.recv(4096) if number not in self._held))

    def _send(self, numbers: bytes) -> None:
        with contextlib.suppress(OSError):  # the loop has closed
            os.write(self._onward, numbers)
