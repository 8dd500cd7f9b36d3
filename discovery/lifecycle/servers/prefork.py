"""gunicorn and uWSGI, which may import the app before they fork its workers."""

import functools
import importlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from discovery import facade
from discovery.lifecycle.keeper.wire import Master
from discovery.lifecycle.ports import Bound, bound_to, listening
from discovery.lifecycle.servers.base import Server, Stack, running_loop
from discovery.lifecycle.servers.spawning import find_uvicorn
from discovery.lifecycle.signals import STOP_SIGNALS

Found = Callable[[Server], None]

_loaded_in = os.getpid()


class Gunicorn(Server):
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._uvicorn = find_uvicorn(Stack())
        self.loop = running_loop()
        self.tls = bool(worker.cfg.is_ssl)
        self.grace = worker.cfg.graceful_timeout
        # SIGINT to the master reaches its workers as SIGQUIT.
        self.signals = (*STOP_SIGNALS, signal.SIGQUIT)
        names = [each.getsockname() for each in worker.sockets]
        shared = () if worker.cfg.reuse_port else [n[:2] if isinstance(n, tuple) else n for n in names]
        self.master = Master(worker.ppid, tuple(shared))
        self._listeners = bound_to(worker.sockets)

    def listeners(self) -> list[Bound]:
        return self._listeners

    def apps(self) -> Sequence[object]:
        return [self._worker.wsgi]

    def on_chained(self) -> None:
        signal.siginterrupt(signal.SIGTERM, False)  # as gunicorn had it
        if self._uvicorn:
            self._uvicorn.on_chained()
        elif not self._worker.alive:  # it was signalled while it imported the app
            self._worker.alive = True
            signal.raise_signal(signal.SIGTERM)

    def on_drain(self) -> None:
        self._worker.max_requests = sys.maxsize
        if self._uvicorn:
            self._uvicorn.on_drain()


def follow_gunicorn(stack: Stack, found: Found) -> None:
    """Every kind of worker calls `notify` once it serves, on the main thread, with its handlers in place."""
    _wrap_notify(found)
    worker = stack.value("self", "gunicorn.workers.base")
    if worker and "run" not in vars(worker):
        run = worker.run

        def run_even_if_signalled() -> None:
            if not worker.alive:
                worker.notify()
            run()

        worker.run = run_even_if_signalled


@functools.cache
def _wrap_notify(found: Found) -> None:
    from gunicorn.workers.base import Worker

    notify = Worker.notify
    seen = set()

    @functools.wraps(notify)
    def notify_and_report(worker: Any) -> None:
        notify(worker)
        if worker.pid == os.getpid() and worker.pid not in seen:
            seen.add(worker.pid)
            found(Gunicorn(worker))

    Worker.notify = notify_and_report


class Uwsgi(Server):
    signals = ()  # its handlers are written in C

    def __init__(self, uwsgi: Any) -> None:
        self._owner = uwsgi.masterpid() or uwsgi.workers()[0]["pid"]
        self.master = Master(self._owner)
        # Its plain `socket` speaks a protocol of its own, to a proxy.
        options = ("http", "http-socket", "http11-socket", "https", "https-socket")
        given = {name: uwsgi.opt[name] for name in options if name in uwsgi.opt}
        self.tls = bool(given) and all(name.startswith("https") for name in given)
        routed = given.keys() & {"http", "https"} and "http-keepalive" not in uwsgi.opt
        self.hangs_up = bool(routed or given.keys() & {"http-socket", "https-socket"})
        self._addresses = [
            value.decode().partition(",")[0]
            for values in given.values()
            for value in (values if isinstance(values, list) else [values])
        ]

    def listeners(self) -> list[Bound]:
        pairs = [address.rpartition(":") for address in self._addresses]
        named = [Bound(host.strip("[]") or "0.0.0.0", int(port)) for host, _, port in pairs if port.isdigit()]
        # The real sockets have an address where the option has a name, but may be another user's.
        real = listening(self._owner)
        return [
            found
            for each in named
            if each.port
            for found in [one for one in real if one.port == each.port] or [each]
        ]


def follow_uwsgi(uwsgi: Any, found: Found) -> None:
    if uwsgi.worker_id():
        found(Uwsgi(uwsgi))
    elif not uwsgi.mule_id():
        _after_uwsgi_forks(uwsgi, found)


@functools.cache
def _after_uwsgi_forks(uwsgi: Any, found: Found) -> None:
    previous = getattr(uwsgi, "post_fork_hook", None)

    def after_fork() -> None:
        if os.getpid() != _loaded_in:
            facade._after_fork()  # uWSGI forks without telling Python
        if previous:
            previous()
        if uwsgi.worker_id():
            found(Uwsgi(uwsgi))

    uwsgi.post_fork_hook = after_fork
    # Importing this module, as the app may yet do, replaces the hook with its own list.
    if uwsgi.masterpid() and "uwsgidecorators" not in sys.modules:
        try:
            importlib.import_module("uwsgidecorators").postfork(after_fork)
        except ImportError:
            return
