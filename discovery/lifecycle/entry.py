"""An app's entry, in the one process that holds it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

from discovery.errors import ClosedError, DiscoveryError, NotRegisteredError, ValidationError
from discovery.facade import Discovery
from discovery.model import Registration
from discovery.scheduler import Scheduler, Task, backoff

logger = logging.getLogger("discovery")

Records = tuple[Registration, ...]
"""The app's own record, then its management port's."""

ACKNOWLEDGE_SECONDS = 1.5
"""How long a shutdown waits for the registry."""


class Holder(Protocol):
    """Where an app's records go: to an `Entry`, or to the keeper's."""

    @property
    def registration(self) -> Registration | None:
        """The app's record, once the registry has acknowledged it."""

    @property
    def error(self) -> DiscoveryError | None: ...

    def hold(self, records: Records, healthy: bool) -> None:
        """Never waits for the registry. Nothing is listed until the app has been healthy once."""

    def release(self) -> float:
        """Deregister, and return for how many seconds calls may still arrive."""

    def close(self) -> None: ...


def drain_seconds(discovery: Discovery) -> float:
    drain = discovery.settings.drain
    return discovery.backend.default_drain if drain is None else drain


class Entry:
    """A `Holder` that writes from a thread of its own, so that a frozen registry holds nobody up."""

    def __init__(self, discovery: Discovery, on_change: Callable[[], object]) -> None:
        self._discovery = discovery
        self._on_change = on_change
        self._scheduler = Scheduler("entry", max_threads=1)
        self._wanted: tuple[Records, bool] = ((), False)
        self._sent: Records = ()
        self._sent_health = True
        self._error: DiscoveryError | None = None
        self._failures = 0
        self._retry = Task()
        self._quiet_at = 0.0
        self.registration: Registration | None = None

    @property
    def error(self) -> DiscoveryError | None:
        return self._error or self._discovery.registry.error

    def hold(self, records: Records, healthy: bool) -> None:
        if (records, healthy) != self._wanted:
            self._wanted = records, healthy
            self._scheduler.call_soon(self._write)

    def release(self) -> float:
        wanted, healthy = self._wanted
        self._wanted = (), False
        if self._sent or (wanted and healthy):
            started, done = time.monotonic(), threading.Event()
            try:
                self._scheduler.call_soon(self._write)
                self._scheduler.call_soon(done.set)
            except RuntimeError:  # Python 3.12 starts no thread at exit; closing the registry deregisters
                return 0.0
            # Callers hear of it only after the registry has. If it is silent, they will hear nothing.
            since = time.monotonic() if done.wait(ACKNOWLEDGE_SECONDS) else started
            self._quiet_at = since + drain_seconds(self._discovery)
        return max(0.0, self._quiet_at - time.monotonic())

    def close(self) -> None:
        self._scheduler.close(timeout=0.2)

    def _write(self) -> None:
        self._retry.cancel()
        records, healthy = self._wanted
        if not self._discovery.backend.writable:
            self._sent = records
            return
        with contextlib.suppress(ClosedError):
            self._remove_all_but({record.key for record in records})
            if records and (healthy or self._sent):
                if records != self._sent or self._failures:
                    self._register(records)
                self._set_health(records[0], healthy)
            self._on_change()

    def _remove_all_but(self, keys: set[tuple[str, str]]) -> None:
        for record in self._sent:
            if record.key in keys:
                continue
            if record is self._sent[0]:
                self.registration, self._sent_health = None, True
            try:
                self._discovery.registry.deregister(record)
                logger.info("deregistered %r at %s", record.service_id, record.address)
            except ClosedError:
                raise
            except DiscoveryError as error:
                logger.warning("could not deregister %r yet: %s", record.service_id, error)
        self._sent = tuple(record for record in self._sent if record.key in keys)

    def _register(self, records: Records) -> None:
        self._sent, own, where = records, records[0], self._discovery.backend.description
        try:
            self._discovery.registry.register_all(records, keep_trying=True)
        except ClosedError:
            raise
        except ValidationError as error:
            logger.error("%s refuses %r: %s", where, own.service_id, error)
            self._error, self._failures = error, 0
        except DiscoveryError as error:
            if not self._failures:
                logger.warning("cannot register %r yet, and will keep trying: %s", own.service_id, error)
            self._error, self._failures = error, self._failures + 1
            self._retry = self._scheduler.call_later(backoff(self._failures), self._write)
        else:
            logger.info("registered %r at %s with %s", own.service_id, own.address, where)
            self.registration, self._error, self._failures = own, None, 0

    def _set_health(self, record: Registration, healthy: bool) -> None:
        if healthy == self._sent_health:
            return
        try:
            self._discovery.registry.set_health(record, healthy)
        except NotRegisteredError:
            return  # its owner deregistered it
        except DiscoveryError:
            pass  # the change stands, and the reconciler reports the outage
        self._sent_health = healthy
