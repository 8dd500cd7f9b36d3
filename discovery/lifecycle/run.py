"""The lifecycle, written once: wait for the port, register, follow the health check, deregister, drain."""

import enum
import logging
import os
import threading
import time
from typing import TYPE_CHECKING

from discovery.errors import ConfigurationError, DiscoveryError, ValidationError
from discovery.lifecycle import events
from discovery.lifecycle.entry import Records
from discovery.lifecycle.health import Health, settle
from discovery.model import Registration

if TYPE_CHECKING:
    from discovery.lifecycle.auto import AbstractAutoServiceRegistration

logger = logging.getLogger("discovery")

NO_PORT_SECONDS = 10.0
"""After this long without a port, say so."""
LISTENER_SECONDS = 10.0
CATCH_UP_SECONDS = 0.3
RECORD_SECONDS = 1.0


class State(enum.StrEnum):
    STOPPED = "STOPPED"
    STARTING = "STARTING"
    """Waiting for the port, the health check or the registry."""
    RUNNING = "RUNNING"
    DRAINING = "DRAINING"


class Run:
    """One stretch from start to stop. It is made late, after any fork and any patching by gevent."""

    def __init__(self, owner: "AbstractAutoServiceRegistration") -> None:
        self._owner = owner
        self.pid = os.getpid()
        self.state = State.STARTING
        self.health = Health(owner.health, owner.settings.health_timeout)
        self.announced: Registration | None = None
        self.attempted = threading.Event()
        self._located = threading.Event()
        self._described = threading.Event()
        self._changed = threading.Event()
        self._lock = threading.RLock()
        self._records: Records = ()
        self._offered = False
        self._problem: DiscoveryError | None = None
        self._quiet_at: float | None = None
        self._holder = owner._holder(self._changed.set) if owner.discovery.backend.writable else None
        self._thread = threading.Thread(target=self._work, name="discovery-lifecycle", daemon=True)

    @property
    def error(self) -> DiscoveryError | None:
        return self._problem or (self._holder.error if self._holder else None)

    @property
    def refusal(self) -> DiscoveryError | None:
        """Why the entry has never been acknowledged."""
        acknowledged = self.state is not State.STARTING or (self._holder and self._holder.registration)
        return None if acknowledged else self.error

    def begin(self) -> None:
        self.signals = self._owner._chain(lambda fatal: self._owner._on_signal(self, fatal))
        self._thread.start()

    def await_record(self) -> None:
        """A worker may get a request before this has found its port, and a handler may want the record."""
        if self._holder and not self._problem:
            self._changed.set()
            self._described.wait(RECORD_SECONDS)

    def leave(self, *, drain: bool, within: float = float("inf")) -> None:
        deadline = time.monotonic() + within
        if drain and threading.current_thread() is not self._thread:
            self._located.wait(2)  # the worker before this one may have left an entry to remove
        with self._lock:
            if self._quiet_at is None:
                self._catch_up()
                self.state, self._quiet_at = State.DRAINING, 0.0
                self._changed.set()
                if self.announced:
                    self._publish(events.InstancePreDeregisteredEvent(self.announced))
                seconds = self._holder.release() if self._holder else self._owner._unlisted_drain()
                self._quiet_at = time.monotonic() + seconds
                if record := self.announced:
                    self.announced = None
                    self._publish(events.InstanceDeregisteredEvent(record))
        if drain and (seconds := min(self._quiet_at, deadline) - time.monotonic()) > 0:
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
                # A signalled worker's health stays as it was: its server may only be replacing it.
                if self.signals.received is None:
                    healthy = self.health.probe(self._owner.loop)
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
            self._described.set()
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
        self._described.set()

    def _advance(self, healthy: bool) -> None:
        if not self._holder:
            self.state = State.RUNNING
        elif self._records:
            self._holder.hold(self._records, healthy)
            self._offered |= healthy
            self._announce()

    def _announce(self) -> None:
        if self._offered and not self.announced and self._holder and (record := self._holder.registration):
            self.state, self.announced = State.RUNNING, record
            self._owner.discovery.registration = record
            self._publish(events.InstanceRegisteredEvent(record))

    def _catch_up(self) -> None:
        """Callers can see the entry, and stop the app, before its acknowledgement is here."""
        deadline = time.monotonic() + CATCH_UP_SECONDS
        self._announce()
        while self._offered and not (self.announced or self.error) and time.monotonic() < deadline:
            time.sleep(0.005)
            self._announce()

    def _publish(self, event: events.LifecycleEvent) -> None:
        for listener in self._owner.listeners:
            try:
                settle(listener(event), self._owner.loop, LISTENER_SECONDS)
            except Exception:
                logger.exception("a listener failed on %s", type(event).__name__)
