"""What every framework's hook is made of: the lifecycle, tied to whichever server runs the app."""

import logging
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from discovery import config
from discovery.backend import Backend
from discovery.facade import Discovery
from discovery.lifecycle import defaults, ports, servers
from discovery.lifecycle.auto import AbstractAutoServiceRegistration
from discovery.lifecycle.entry import Holder, drain_seconds
from discovery.lifecycle.events import EventListener
from discovery.lifecycle.health import Health, HealthCheck
from discovery.lifecycle.keeper import wire
from discovery.lifecycle.reach import reached
from discovery.lifecycle.run import Run, State
from discovery.lifecycle.signals import SignalChain
from discovery.model import Registration

logger = logging.getLogger("discovery")

FINISH_SECONDS = 30.0
"""How long requests may run on after the drain, under a server that would not wait for them."""
SPARE_SECONDS = 3.0
"""What a drain leaves of the server's graceful timeout, for the last requests and the app's shutdown."""

_hooks: "weakref.WeakSet[Hook]" = weakref.WeakSet()


class Hook(AbstractAutoServiceRegistration):
    """Starts by itself when a server runs the app that holds it, and never otherwise.

    `framework` is the framework's own configuration; other keyword arguments are settings.
    """

    def __init__(
        self,
        *,
        asgi: bool = False,
        framework: Mapping[str, Any] | None = None,
        listeners: Iterable[EventListener] = (),
        health: HealthCheck | None = None,
        registration: Callable[..., Registration] = Registration,
        **arguments: Any,
    ) -> None:
        backend = arguments.pop("url") if isinstance(arguments.get("url"), Backend) else None
        if name := os.environ.get(wire.RUN_NAME):
            arguments["name"] = name
        discovery = Discovery(backend, settings=config.load(arguments, framework).settings)
        super().__init__(discovery, listeners=listeners, health=health)
        self._asgi = asgi
        self._factory = registration
        self._check_name(registration)
        self._server = servers.Server()
        self._served_by: weakref.WeakKeyDictionary[servers.Server, bool] = weakref.WeakKeyDictionary()
        self._taken_in: int | None = None
        self._checked = False
        self._has_lifespan = False
        self.starting = False
        """The app's own start-up is running."""
        self.requests: set[object] = set()
        """Those in progress, where the server may not wait for them."""
        self.health_path = self.settings.health_path if self.settings.enabled else None
        defaults.adopt(discovery)

    @property
    def active(self) -> bool:
        return self.settings.enabled and self.settings.auto_register

    @property
    def server_hangs_up(self) -> bool:
        return self._server.hangs_up

    def install(self) -> None:
        """Call this once the app holds the hook."""
        if not self.active:
            return
        _hooks.add(self)
        if wire.RUN_SOCKET in os.environ:
            from discovery.lifecycle.keeper.client import announce_hook

            announce_hook()
        if servers.look(_on_server, for_lifespan=self._asgi):
            self._check_once()
        else:
            servers.watch(_on_server)

    def on_lifespan(self) -> None:
        self.starting = True
        if self.active:
            self._has_lifespan = servers.look(_on_server)
            if self._has_lifespan:
                self._check_once()

    def leave(self) -> None:
        """Deregister at once, since the server takes no more calls."""
        if run := self._current():
            run.leave(drain=False)

    def finish(self) -> None:
        """The server has stopped serving."""
        run = self._current()
        self.stop(drain=False)
        self._taken_in, self._has_lifespan = None, False
        if run and run.signals.received is not None:
            self.discovery.close()  # the signal will end the process, with no exit handlers

    def on_first_request(self) -> None:
        if run := self._current():
            run.await_record()
        # A server that was not recognised would otherwise go unregistered without a word.
        elif self.active and self._taken_in is None and ports.listening():
            logger.warning(
                "%r is not registered, since no server that the hook knows is running it: start the server "
                "with `discovery run`, and set advertise_port if it has several ports",
                self.settings.name,
            )

    def report(self) -> tuple[int, bytes]:
        """The health route's status and body. An outage of the registry does not fail it."""
        run = self._current()
        healthy = run.health.passing if run else None
        if healthy is None:
            health = Health(self.health, self.settings.health_timeout)
            healthy = health.probe(self.loop)
            health.close()
        draining = self.state is State.DRAINING
        error = self.error or self.discovery.client.error
        body = {
            "status": "DRAINING" if draining else "UP" if healthy else "DOWN",
            "discovery": {
                "registry": self.discovery.backend.url.scheme,
                "registered": self.registration is not None and self.error is None,
                # The route is public, and the message would name hosts.
                "error": type(error).__name__ if error else None,
            },
        }
        return 200 if healthy and not draining else 503, msgspec.json.encode(body)

    def get_registration(self) -> Registration | None:
        if self.starting or (listeners := self._server.listeners()) is None:
            return None
        only_management = {each.port for each in listeners} == {self.settings.management_port}
        if only_management and isinstance(self._server, servers.Embedded):
            return None  # the app's own port is yet to come
        return ports.describe(
            self.settings, self.discovery.backend, listeners, tls=self._server.tls, factory=self._factory
        )

    @property
    def _longest_drain(self) -> float:
        return max(self._server.grace - SPARE_SECONDS, self._server.grace * 0.7)

    def _check_once(self) -> None:
        # A worker that replaces another during an outage must not bring a running server down.
        if self.settings.fail_fast and not self._checked and not wire.is_kept(os.getppid()):
            self.check_registry()
        self._checked = True

    def _take(self, server: servers.Server) -> None:
        current = self._server
        if isinstance(server, servers.Embedded):
            if not self._is_served_by(server):
                return
            if isinstance(current, servers.Embedded) and self._taken_in == os.getpid() and not current.closed:
                current.sockets += server.sockets
                return
            self._check_once()
        if self._taken_in == os.getpid():
            if not current.closed or self.state is State.DRAINING:
                return
            self.finish()
        self._server, self._taken_in, self.loop = server, os.getpid(), server.loop
        server.when_serving(lambda: self._begin(server))

    def _is_served_by(self, server: servers.Server) -> bool:
        if (apps := server.apps()) is None:
            return True
        if server not in self._served_by:
            found = reached(apps, hooks := {self, *_hooks})
            for hook in hooks:
                hook._served_by[server] = hook in found
        return self._served_by[server]

    def _begin(self, server: servers.Server) -> bool:
        if self.starting and server.loop:
            return False
        if self._has_lifespan or self._is_served_by(server):
            self.start(wait=False)
            server.on_chained()
            if drain_seconds(self.discovery) > self._longest_drain and wire.RUN_SOCKET not in os.environ:
                logger.warning(
                    "the drain will be cut to %g s: raise the server's graceful timeout above %g s",
                    self._longest_drain,
                    drain_seconds(self.discovery) + SPARE_SECONDS,
                )
        elif not any(
            hook.settings.name == self.settings.name and hook._is_served_by(server) for hook in _hooks
        ):
            logger.warning("%r is not registered, since the server runs another app", self.settings.name)
        return True

    def _holder(self, on_change: Callable[[], object]) -> Holder:
        master = self._server.master
        if wire.RUN_SOCKET in os.environ:
            master = master or wire.Master(os.getpid())
        # Each worker has a `memory://` of its own.
        if master is None or os.name != "posix" or self.discovery.backend.url.scheme == "memory":
            return super()._holder(on_change)
        from discovery.lifecycle.keeper.client import KeeperClient

        def signalled() -> bool:
            run = self._current()
            return run is not None and run.signals.received is not None

        return KeeperClient(
            self.discovery, master, on_change=on_change, on_dismiss=self.leave, signalled=signalled
        )

    def _chain(self, drain: Callable[[bool], object]) -> SignalChain:
        server = self._server
        if threading.current_thread() is not threading.main_thread() and self._unlisted_drain():
            logger.warning(
                "%r cannot drain, since its server is not on the main thread: use `discovery run`",
                self.settings.name,
            )
        return SignalChain(server.signals, drain, loop=server.loop, echoes=server.master is not None)

    def _on_signal(self, run: Run, fatal: bool) -> None:
        self._server.on_drain()
        run.leave(drain=True, within=self._longest_drain)
        if fatal:
            deadline = time.monotonic() + FINISH_SECONDS
            while self.requests and time.monotonic() < deadline and not run.signals.hurry.wait(0.01):
                if not self.requests:
                    run.signals.hurry.wait(0.1)  # the last answer is still on its way out
            if run.signals.kills:
                self.finish()

    def _on_tick(self, run: Run) -> None:
        server = self._server
        if isinstance(server, servers.Embedded) and server.closed and run.signals.received is None:
            self.finish()
        elif self.settings.fail_fast and run.refusal:
            logger.error("stopping, since fail_fast is set: %s", run.refusal)
            run.leave(drain=False)
            os.kill(server.master.pid if server.master else os.getpid(), signal.SIGTERM)

    def _unlisted_drain(self) -> float:
        master = self._server.master
        if wire.RUN_SOCKET in os.environ or (master and master.reloads):
            return 0.0
        return super()._unlisted_drain()


def _on_server(server: servers.Server) -> None:
    for hook in list(_hooks):
        hook._take(server)
