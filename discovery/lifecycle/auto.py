"""The lifecycle, written once: wait for the port, register, follow the health check, deregister, drain."""

import atexit
import enum
import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

import msgspec

from discovery import config
from discovery.errors import ConfigurationError, DiscoveryError, ValidationError
from discovery.facade import Discovery
from discovery.interfaces import off_loop
from discovery.lifecycle import events
from discovery.lifecycle.entry import Entry, Holder, Records, drain_seconds
from discovery.model import Registration

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from discovery.lifecycle.health import HealthCheck
    from discovery.lifecycle.signals import SignalChain

logger = logging.getLogger("discovery")

NO_PORT_SECONDS = 10.0
"""After this long without a port, say so."""
LISTENER_SECONDS = 10.0


class State(enum.StrEnum):
    STOPPED = "STOPPED"
    STARTING = "STARTING"
    """Waiting for the port, the health check or the registry."""
    RUNNING = "RUNNING"
    DRAINING = "DRAINING"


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
        health: "HealthCheck | None" = None,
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
        self._run: _Run | None = None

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
        self._run = run = _Run(self)
        atexit.register(self._at_exit)
        run.begin()
        if wait:
            run.attempted.wait(self.settings.health_timeout + self.settings.timeout + 1)
            try:
                if self.settings.fail_fast and run.error:
                    raise run.error
                if not run.announced:
                    self.check_registry()
            except DiscoveryError:
                self.stop(drain=False)
                raise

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
        await off_loop(self.start)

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

    def _current(self) -> "_Run | None":
        """A forked child has no part in its parent's run."""
        run = self._run
        return run if run and run.pid == os.getpid() else None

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

    def _on_signal(self, run: "_Run", fatal: bool) -> None:
        run.leave(drain=True)
        if run.signals.kills:
            self.discovery.close()

    def _on_tick(self, run: "_Run") -> None:  # noqa: B027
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


class _Run:
    """One stretch from start to stop. It is made late, after any fork and any patching by gevent."""

    def __init__(self, owner: AbstractAutoServiceRegistration) -> None:
        from discovery.lifecycle.health import Health

        self._owner = owner
        self.pid = os.getpid()
        self.state = State.STARTING
        self.health = Health(owner.health, owner.settings.health_timeout)
        self.announced: Registration | None = None
        self.attempted = threading.Event()
        self._located = threading.Event()
        self._changed = threading.Event()
        self._lock = threading.RLock()
        self._records: Records = ()
        self._problem: DiscoveryError | None = None
        self._quiet_at: float | None = None
        self._holder = owner._holder(self._changed.set) if owner.discovery.backend.writable else None
        self._thread = threading.Thread(target=self._work, name="discovery-lifecycle", daemon=True)

    @property
    def error(self) -> DiscoveryError | None:
        return self._problem or (self._holder.error if self._holder else None)

    def begin(self) -> None:
        self.signals = self._owner._chain(lambda fatal: self._owner._on_signal(self, fatal))
        self._thread.start()

    def leave(self, *, drain: bool) -> None:
        if drain and threading.current_thread() is not self._thread:
            self._located.wait(2)  # the worker before this one may have left an entry to remove
        with self._lock:
            if self._quiet_at is None:
                self.state, self._quiet_at = State.DRAINING, 0.0
                self._changed.set()
                if self.announced:
                    self._publish(events.InstancePreDeregisteredEvent(self.announced))
                seconds = self._holder.release() if self._holder else self._owner._unlisted_drain()
                self._quiet_at = time.monotonic() + seconds
                if record := self.announced:
                    self.announced = None
                    self._publish(events.InstanceDeregisteredEvent(record))
        if drain and (seconds := self._quiet_at - time.monotonic()) > 0:
            logger.info("draining for %.1f s", seconds)
            self.signals.hurry.wait(seconds)

    def close(self) -> None:
        self.signals.remove()
        if self._records:
            self._owner.discovery.registration = None
        if self._holder:
            self._holder.close()
        self.health.close()
        if threading.current_thread() is not self._thread:
            self._thread.join(0.2)

    def _work(self) -> None:
        started = check_at = time.monotonic()
        healthy = False
        while self.state is not State.DRAINING:
            self._changed.clear()
            waited = time.monotonic() - started
            if self._holder and not self._records:
                self._locate(waited)
            waiting = self._holder is not None and not self._records
            if not waiting and time.monotonic() >= check_at:
                healthy = self.signals.received is None and self.health.probe(self._owner.loop)
                check_at = time.monotonic() + self._owner.settings.health_interval
            with self._lock:
                if self._quiet_at is not None:
                    break
                self._advance(healthy)
            self._located.set()
            if waiting or not healthy or self.state is State.RUNNING or self.error:
                self.attempted.set()
            self._owner._on_tick(self)
            pause = min(1.0, 0.02 + waited / 10) if waiting else check_at - time.monotonic()
            if self._quiet_at is None:
                self._changed.wait(max(0.0, pause))
        self.attempted.set()

    def _locate(self, waited: float) -> None:
        try:
            if not (registration := self._owner.get_registration()):
                if waited > NO_PORT_SECONDS:
                    raise ConfigurationError(
                        "no listening port has been found yet; if the app is reached through another, "
                        "set advertise_port (DISCOVERY_ADVERTISE_PORT)"
                    )
                return
        except DiscoveryError as error:
            if str(error) != str(self._problem):
                logger.error("%r is not registered: %s", self._owner.settings.name or "the app", error)
            self._problem = error
            return
        self._problem = None
        self._publish(event := events.InstancePreRegisteredEvent(registration))
        if isinstance(event.registration, Registration):
            registration = event.registration
        else:
            logger.error("a listener set the registration to %.80r, which is ignored", event.registration)
        try:
            management = self._owner.get_management_registration(registration)
        except ValidationError as error:
            logger.error("the management port is not registered: %s", error)
            management = None
        self._records = (registration, management) if management else (registration,)
        self._owner.discovery.registration = registration

    def _advance(self, healthy: bool) -> None:
        if not self._holder:
            self.state = State.RUNNING
        elif self._records:
            self._holder.hold(self._records, healthy)
            if healthy and not self.announced and (record := self._holder.registration):
                self.state, self.announced = State.RUNNING, record
                self._owner.discovery.registration = record
                self._publish(events.InstanceRegisteredEvent(record))

    def _publish(self, event: events.LifecycleEvent) -> None:
        from discovery.lifecycle.health import settle

        for listener in self._owner.listeners:
            try:
                settle(listener(event), self._owner.loop, LISTENER_SECONDS)
            except Exception:
                logger.exception("a listener failed on %s", type(event).__name__)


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
        return ports.describe(self.settings, listeners, factory=self._factory) if listeners else None
