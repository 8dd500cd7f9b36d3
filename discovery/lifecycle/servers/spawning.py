"""uvicorn, hypercorn and granian, whose workers each import the app."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from discovery.lifecycle.keeper.wire import Master
from discovery.lifecycle.ports import Bound, bound_to, once_listening
from discovery.lifecycle.servers.base import Server, Stack, running_loop

_HYPERCORN = ("hypercorn.asyncio.run", "hypercorn.trio.run")
_GRANIAN = "granian.server.mp"


class Uvicorn(Server):
    def __init__(self, server: Any, is_worker: bool) -> None:
        self._server = server
        self.loop = running_loop()
        self.tls = bool(server.config.is_ssl)
        if is_worker:
            self.master = Master(os.getppid(), reloads=bool(server.config.should_reload))

    def listeners(self) -> list[Bound] | None:
        if not self._server.started:
            return None
        return bound_to(each for server in self._server.servers for each in server.sockets or ())

    def apps(self) -> Sequence[object]:
        return [self._server.config.loaded_app]

    @property
    def closed(self) -> bool:
        return bool(self._server.should_exit)

    def on_drain(self) -> None:
        self._server.config.limit_max_requests = None
        vars(self._server).pop("limit_max_requests", None)


def find_uvicorn(stack: Stack) -> Uvicorn | None:
    # The lifespan is a task of its own: where the user runs the loop, only the handler leads to the server.
    handled_by = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    candidates = [*stack.values("self", "uvicorn.server"), handled_by]
    if stack.within("uvicorn") and running_loop():
        for server in candidates:
            if hasattr(server, "should_exit") and hasattr(server, "started"):
                return Uvicorn(server, is_worker=stack.within("uvicorn._subprocess"))
    return None


class Hypercorn(Server):
    def __init__(self, stack: Stack, sockets: Any) -> None:
        self._app = stack.value("app", *_HYPERCORN)
        self._bound = bound_to([*sockets.secure_sockets, *sockets.insecure_sockets])
        self.tls = not sockets.insecure_sockets
        self.loop = running_loop()
        if stack.within("multiprocessing.spawn"):
            self.master = Master(os.getppid())
            self.signals = ()  # its master stops it through shared memory

    def listeners(self) -> list[Bound] | None:
        return once_listening(self._bound)

    def apps(self) -> Sequence[object] | None:
        return [self._app] if self._app else None


def find_hypercorn(stack: Stack) -> Hypercorn | None:
    sockets = stack.value("sockets", *_HYPERCORN)
    return Hypercorn(stack, sockets) if sockets else None


class Granian(Server):
    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        wanted, shared = stack.value("sock", _GRANIAN)
        if shared:  # elsewhere than on Linux, the master listens
            self._bound = bound_to([stack.value("_sso", _GRANIAN)])
        else:
            self._bound = [] if wanted.is_uds() else [Bound(*wanted.__getstate__()[:2])]
        loop = stack.value("loop", _GRANIAN)
        target = stack.value("target", _GRANIAN)
        self._installs_late = "asyncio" not in target.__name__
        self.loop = None if self._installs_late else loop
        self.tls = any(each[0] for each in _tls_contexts(stack))
        reloads = "--reload" in sys.argv or os.environ.get("GRANIAN_RELOAD", "").lower() in ("1", "true")
        self.master = Master(os.getppid(), reloads=reloads)

    def listeners(self) -> list[Bound] | None:
        return once_listening(self._bound)

    def apps(self) -> Sequence[object]:
        return [self._stack.value("callback", _GRANIAN)]

    def when_serving(self, start: Callable[[], bool]) -> None:
        if not self._installs_late:
            super().when_serving(start)
            return
        # Between installing its handlers and waiting for them, such a worker runs no other Python code.
        signals: Any = sys.modules["granian._signals"]
        install = signals.set_sync_signals

        def install_and_start() -> object:
            event = install()
            start()
            return event

        signals.set_sync_signals = install_and_start


def _tls_contexts(stack: Stack) -> list[tuple[Any, ...]]:
    """Of the worker's arguments, the tuple that starts with whether TLS is on."""
    arguments = stack.value("args", _GRANIAN) or ()
    return [each for each in arguments if type(each) is tuple and each and type(each[0]) is bool]


def find_granian(stack: Stack) -> Granian | None:
    return Granian(stack) if stack.value("sock", _GRANIAN) else None
