"""Auto-registration, as users and hooks see it."""

import atexit
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

import msgspec

from discovery import config
from discovery.errors import ConfigurationError, DiscoveryError
from discovery.facade import Discovery
from discovery.lifecycle import events
from discovery.lifecycle.entry import Entry, Holder, drain_seconds
from discovery.lifecycle.health import HealthCheck
from discovery.lifecycle.run import Run, State
from discovery.model import Registration
from discovery.offloading import off_loop

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from discovery.lifecycle.signals import SignalChain


class AbstractAutoServiceRegistration(ABC):
    """Keeps an app registered from `start` to `stop`, or for a `with` block. Both can be repeated.

    A subclass says what to register. Other keyword arguments are settings, such as `management_port`.
    Without a `discovery`, one is made from the configuration, and `stop` closes it.
    """

    def __init__(
        self,
        discovery: Discovery | None = None,
        *,
        listeners: Iterable[events.EventListener] = (),
        health: HealthCheck | None = None,
        **settings: Any,
    ) -> None:
        self._owns_discovery = discovery is None
        self.discovery = discovery or Discovery(**settings)
        changes = config.convert(settings) if discovery else {}
        self.settings = msgspec.structs.replace(self.discovery.settings, **changes)
        self.listeners = list(listeners) if isinstance(listeners, Iterable) else [listeners]
        for name, function in [("health", health), *(("listeners", each) for each in self.listeners)]:
            if not (callable(function) or (function is None and name == "health")):
                raise ConfigurationError(f"{name} takes functions; got {function!r:.80}")
        self.health = health
        self.loop: AbstractEventLoop | None = None
        """Where a health check or a listener that is a coroutine function runs."""
        self._run: Run | None = None

    @abstractmethod
    def get_registration(self) -> Registration | None:
        """The app's record, or None until its port listens. After a `DiscoveryError` it is asked again."""

    def get_management_registration(self, registration: Registration) -> Registration | None:
        return management_record(registration, self.settings.management_port)

    @property
    def state(self) -> State:
        return run.state if (run := self._current()) else State.STOPPED

    @property
    def running(self) -> bool:
        return self.state is not State.STOPPED

    @property
    def registration(self) -> Registration | None:
        """The app's record, once the registry has acknowledged it."""
        return run.announced if (run := self._current()) else None

    @property
    def error(self) -> DiscoveryError | None:
        """Why the app is not listed, or may not be."""
        return run.error if (run := self._current()) else None

    def start(self, *, wait: bool = True) -> None:
        """Returns after the first attempt. If the port, app or registry is not ready, it goes on trying."""
        if self._current() or not (self.settings.enabled and self.settings.auto_register):
            return
        if self.discovery.closed:
            self.discovery = Discovery(self.discovery.backend.forked())
            self._owns_discovery = True
        self._run = run = Run(self)
        atexit.register(self._at_exit)
        run.begin()
        if wait:
            self._await_first_attempt()

    def stop(self, *, drain: bool = True) -> None:
        """Deregister, wait until callers have heard of it, and close the registry."""
        if not (run := self._current()):
            return
        run.leave(drain=drain)
        self._run = None
        atexit.unregister(self._at_exit)
        if self._owns_discovery:
            self.discovery.close()
        run.close()

    def check_registry(self) -> None:
        """With `fail_fast`, raise unless the registry answers."""
        if self.settings.fail_fast:
            self.discovery.client.get_services()

    async def astart(self) -> None:
        import asyncio

        self.loop = asyncio.get_running_loop()
        self.start(wait=False)  # here, since only the main thread can install signal handlers
        await off_loop(self._await_first_attempt)

    async def astop(self, *, drain: bool = True) -> None:
        await off_loop(self.stop, drain=drain)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        await self.astart()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.astop()

    def _current(self) -> Run | None:
        """A forked child has no part in its parent's run."""
        run = self._run
        return run if run and run.pid == os.getpid() else None

    def _await_first_attempt(self) -> None:
        if not (run := self._current()):
            return
        run.attempted.wait(self.settings.health_timeout + self.settings.timeout + 1)
        try:
            if self.settings.fail_fast and run.refusal:
                raise run.refusal
            if not run.announced:
                self.check_registry()
        except DiscoveryError:
            self.stop(drain=False)
            raise

    def _at_exit(self) -> None:
        self.stop(drain=False)

    def _check_name(self, factory: Callable[..., Registration]) -> None:
        """Refuse a record that could never be stored now, and not later on a background thread."""
        settings = self.settings
        if not (settings.enabled and settings.auto_register and self.discovery.backend.writable):
            return
        if settings.name is None:
            raise ConfigurationError("the app has no name: pass name= or --name, or set DISCOVERY_NAME")
        record = factory(
            service_id=settings.name,
            host=settings.advertise_host or "127.0.0.1",
            port=settings.advertise_port or 80,
            instance_id=settings.instance_id or "",
            metadata=settings.metadata,
            weight=settings.weight,
        )
        self.discovery.backend.check(record)

    # What a hook, which knows its server, does otherwise

    def _holder(self, on_change: Callable[[], object]) -> Holder:
        return Entry(self.discovery, on_change)

    def _chain(self, drain: Callable[[bool], object]) -> "SignalChain":
        from discovery.lifecycle.signals import STOP_SIGNALS, SignalChain

        return SignalChain(STOP_SIGNALS, drain, loop=self.loop)

    def _on_signal(self, run: Run, fatal: bool) -> None:
        run.leave(drain=True)
        if run.signals.kills:
            self.discovery.close()

    def _on_tick(self, run: Run) -> None:  # noqa: B027
        pass

    def _unlisted_drain(self) -> float:
        """On a read-only registry something else lists the app, and needs as long to spread the news."""
        return drain_seconds(self.discovery)


def management_record(registration: Registration, port: int | None) -> Registration | None:
    if port is None:
        return None
    own_id = registration.instance_id != registration.replace(instance_id="").instance_id
    return Registration(
        service_id=f"{registration.service_id}-management",
        instance_id=f"{registration.instance_id}-management" if own_id else "",
        host=registration.host,
        port=port,
        secure=registration.secure,
        metadata=registration.metadata,
    )


class AutoServiceRegistration(AbstractAutoServiceRegistration):
    """Registers whatever this process serves on `port`, or on its only port.

    `registration` makes the record from the portable fields: a backend's own class, or a `partial` of one.
    """

    def __init__(
        self,
        discovery: Discovery | None = None,
        *,
        port: int | None = None,
        registration: Callable[..., Registration] = Registration,
        **arguments: Any,
    ) -> None:
        super().__init__(discovery, **arguments)
        if port is not None and not (type(port) is int and 0 < port < 65536):
            raise ConfigurationError(f"port must be an integer from 1 to 65535; got {port!r:.80}")
        self._port = port
        self._factory = registration
        self._check_name(registration)

    def get_registration(self) -> Registration | None:
        from discovery.lifecycle import ports

        listeners = [
            each
            for each in ports.listening(descendants=True)
            if each.port == self._port or (self._port is None and each.port != self.settings.management_port)
        ]
        if not listeners:
            return None
        return ports.describe(self.settings, self.discovery.backend, listeners, factory=self._factory)
