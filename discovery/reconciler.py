"""Holds what should be registered, and makes it so."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from discovery.backend import Backend
from discovery.errors import (
    ClosedError,
    DiscoveryError,
    NotRegisteredError,
    RegistryUnavailableError,
    UnsupportedError,
    ValidationError,
)
from discovery.interfaces import ServiceRegistry
from discovery.model import Registration, Status
from discovery.scheduler import Scheduler, Task, backoff, jitter, refuse_threads_before_an_unsafe_fork

logger = logging.getLogger("discovery")

RENEW_SECONDS = 2.0
REWRITE_SECONDS = 300.0
CLOSE_SECONDS = 1.0
_BATCH = 1000

Key = tuple[str, str]


class _Entry(NamedTuple):
    """The record, its owner's status and its health are kept apart, so that none undoes another."""

    registration: Registration
    override: Status = Status.UP
    healthy: bool = True

    @property
    def record(self) -> Registration:
        if self.override is not Status.UP:
            return self.registration.replace(status=self.override)
        return self.registration if self.healthy else self.registration.replace(status=Status.DOWN)


class Reconciler(ServiceRegistry):
    """The `ServiceRegistry` that users call. What it has registered stays registered until it is told."""

    def __init__(self, backend: Backend) -> None:
        self._closed = False
        self.attach(backend)

    def attach(self, backend: Backend) -> None:
        """Start from nothing, as a forked child does: its parent's entries are not its own."""
        self._backend = backend
        self._lock = threading.RLock()
        self._released = threading.Condition(self._lock)
        self._scheduler = Scheduler("reconciler", max_threads=2)
        self._entries: dict[Key, _Entry] = {}
        self._unwritten: set[Key] = set()
        self._acknowledged: set[Key] = set()
        self._leaving: dict[Key, Registration] = {}
        self._claimed: set[Key] = set()
        self._delegates: dict[Key, ServiceRegistry] = {}
        self._next_pass: Task | None = None
        self._passing = False
        self._failures = self._outages = 0
        self._rewrite_at = time.monotonic() + jitter(REWRITE_SECONDS)
        self.error: DiscoveryError | None = None
        """Why the last background write or renewal failed, until one succeeds."""
        backend.on_reset = self._rewrite_all

    def register(self, registration: Registration) -> None:
        self.register_all([registration])

    def register_all(self, registrations: Iterable[Registration], *, keep_trying: bool = False) -> None:
        """If this raises, the batch is undone; with `keep_trying`, it is written as soon as it can be."""
        batch = {_key_of(registration): registration for registration in registrations}
        for registration in batch.values():
            self._backend.check(registration)
        for key in self._delegates.keys() & batch.keys():
            self._delegates[key].register(batch.pop(key))
        if not batch:
            return
        with self._claim(batch):
            with self._lock:
                before = {key: self._entries[key] for key in batch if key in self._entries}
                for key, registration in batch.items():
                    old = before.get(key)
                    self._entries[key] = (
                        old._replace(registration=registration) if old else _Entry(registration)
                    )
                    self._leaving.pop(key, None)
            try:
                self._write(batch)
            except DiscoveryError as error:
                if not keep_trying or isinstance(error, ValidationError | UnsupportedError):
                    self._undo(batch, before)
                raise

    def deregister(self, registration: Registration) -> None:
        self.deregister_all([registration])

    def deregister_all(self, registrations: Iterable[Registration]) -> None:
        """If this raises, the entries are still removed as soon as they can be."""
        batch = {_key_of(registration): registration for registration in registrations}
        for key in self._delegates.keys() & batch.keys():
            self._delegates[key].deregister(batch.pop(key))
        if batch:
            self._forget(batch.values())  # ahead of the claim, which may time out
            with self._claim(batch):
                self._remove(batch)

    def set_status(self, registration: Registration, status: Status) -> None:
        """The owner's status. It survives registering again, and ends with `UP` or deregistration."""
        status = Status(status)
        if delegate := self._delegates.get(_key_of(registration)):
            return delegate.set_status(registration, status)

        def change(entry: _Entry) -> _Entry:
            if status is Status.UP:  # also for an instance that was registered as out of service
                entry = entry._replace(registration=entry.registration.replace(status=status))
            return entry._replace(override=status)

        return self._change(registration.key, change)

    def set_health(self, registration: Registration, healthy: bool) -> None:
        """The outcome of the app's own check."""
        self._change(registration.key, lambda entry: entry._replace(healthy=healthy))

    def get_status(self, registration: Registration) -> Status:
        self._check_open()
        _key_of(registration)
        return self._backend.get_status(registration)

    def is_registered(self, registration: Registration) -> bool:
        """Whether the registry has acknowledged the entry, as far as this process knows. No I/O."""
        key = registration.key
        return key in self._acknowledged and key in self._entries

    def delegate(self, registration: Registration, holder: ServiceRegistry | None) -> None:
        """Send writes for this instance to the process that holds it; None takes them back."""
        if holder:
            self._delegates[registration.key] = holder
        else:
            self._delegates.pop(registration.key, None)

    def close(self) -> None:
        """Deregister what this process holds, as far as a second allows, and close the backend."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            held = [entry.registration for entry in self._entries.values()]
            self._forget(registration for registration in held if registration.ephemeral)
            self._entries.clear()
            self._unwritten.clear()
        self._scheduler.stop()
        farewell = threading.Thread(target=self._say_goodbye, name="discovery-goodbye", daemon=True)
        if self._leaving:
            try:
                farewell.start()
                farewell.join(CLOSE_SECONDS)
            except RuntimeError:  # Python 3.12 starts no thread at exit
                self._say_goodbye()
        self._backend.close()
        self._scheduler.close()
        if farewell.is_alive():
            farewell.join(CLOSE_SECONDS)

    def _say_goodbye(self) -> None:
        with self._lock:
            self._released.wait_for(lambda: not self._claimed, CLOSE_SECONDS / 2)
        try:
            self._remove(list(self._leaving))
        except DiscoveryError as error:
            logger.warning("could not deregister from %s: %s", self._backend.description, error)

    def _check_open(self) -> None:
        refuse_threads_before_an_unsafe_fork()
        if self._closed:
            raise ClosedError(f"the link to {self._backend.description} is closed")

    def _change(self, key: Key, change: Callable[[_Entry], _Entry]) -> None:
        """The change stands even if this raises, and is written as soon as it can be."""
        with self._lock:
            self._check_open()
            if key not in self._entries:
                raise NotRegisteredError(f"this process has not registered {key[1]!r} of {key[0]!r}")
            self._entries[key] = change(self._entries[key])
            self._unwritten.add(key)
        with self._claim([key]):
            self._write([key])

    def _forget(self, registrations: Iterable[Registration]) -> None:
        with self._lock:
            for registration in registrations:
                entry = self._entries.pop(key := registration.key, None)
                self._unwritten.discard(key)
                self._acknowledged.discard(key)
                self._leaving.setdefault(key, entry.registration if entry else registration)

    def _undo(self, batch: dict[Key, Registration], before: dict[Key, _Entry]) -> None:
        # A write that timed out may have landed, so the old state is written back, not just remembered.
        with self._lock:
            for key, registration in batch.items():
                if key not in before:
                    self._forget([registration])
                    if not registration.ephemeral:  # it may have been there before this process was
                        del self._leaving[key]
                elif entry := self._entries.get(key):
                    self._entries[key] = entry._replace(registration=before[key].registration)

    # Writing. One write at a time for each instance, so that nothing revives one that has left.

    @contextlib.contextmanager
    def _claim(self, keys: Collection[Key]) -> Iterator[None]:
        with self._lock:
            self._check_open()
            if not (free := self._claimed.isdisjoint(keys)):
                outages = self._outages
                free = self._released.wait_for(
                    lambda: self._claimed.isdisjoint(keys), self._backend.settings.timeout
                )
                # If the write ahead has just timed out, another would double this caller's wait.
                free = free and self._outages == outages
            if free:
                self._check_open()
                self._claimed.update(keys)
        try:
            if not free:
                raise RegistryUnavailableError(f"{self._backend.description} is not answering")
            yield
        except RegistryUnavailableError:
            self._outages += 1
            raise
        finally:
            with self._lock:
                if free:
                    self._claimed.difference_update(keys)
                    self._released.notify_all()
            if self._next_pass is None:
                self._plan(jitter(RENEW_SECONDS))

    def _write(self, keys: Collection[Key]) -> None:
        with self._lock:
            records = [self._entries[key].record for key in keys if key in self._entries]
            self._unwritten.difference_update(keys)  # first, so that a reset during the write counts
        try:
            if records:
                self._backend.register_all(records)
        except BaseException:
            self._mark_unwritten(keys)
            raise
        with self._lock:
            self._acknowledged.update(
                key for key in keys if key in self._entries and key not in self._unwritten
            )

    def _remove(self, keys: Collection[Key]) -> None:
        with self._lock:
            records = [self._leaving[key] for key in keys if key in self._leaving]
        retry = False
        try:
            if records:
                self._backend.deregister_all(records)
        except RegistryUnavailableError:
            retry = True
            raise
        finally:
            with self._lock:
                for record in () if retry else records:
                    self._leaving.pop(record.key, None)

    def _mark_unwritten(self, keys: Iterable[Key]) -> None:
        with self._lock:
            self._unwritten.update(key for key in keys if key in self._entries)
            self._acknowledged -= self._unwritten

    # In the background

    def _rewrite_all(self) -> None:
        self._mark_unwritten(self._entries)
        # A backend that is failing reports a reset at each attempt; the backoff stands.
        if self._entries and not self._failures:
            self._plan(0)

    def _plan(self, delay: float) -> None:
        with self._lock:
            if self._passing:
                return  # the running pass plans the next
            if self._next_pass:
                self._next_pass.cancel()
            self._next_pass = task = Task(self._pass)
        self._scheduler.call_later(delay, lambda: task.function and task.function())

    def _pass(self) -> None:
        with self._lock:
            if self._passing:
                return
            self._passing = True
        try:
            self._reconcile()
            self._note(None)
        except DiscoveryError as error:
            self._note(error)
        finally:
            with self._lock:
                self._passing, self._next_pass = False, None
            if self._failures or self._unwritten or self._leaving:
                self._plan(backoff(self._failures))
            elif self._entries:
                self._plan(jitter(RENEW_SECONDS))

    def _reconcile(self) -> None:
        if time.monotonic() >= self._rewrite_at:
            self._rewrite_at = time.monotonic() + jitter(REWRITE_SECONDS)
            with self._lock:
                self._unwritten.update(self._entries)
        with self._lock:
            records = [entry.record for key, entry in self._entries.items() if key not in self._unwritten]
        if records:
            self._mark_unwritten([record.key for record in self._backend.renew(records)])
        for pending, apply in ((self._leaving, self._remove), (self._unwritten, self._write_what_fits)):
            with self._lock:
                keys = [key for key in pending if key not in self._claimed]
            for start in range(0, len(keys), _BATCH):
                with self._claim(batch := keys[start : start + _BATCH]):
                    apply(batch)

    def _write_what_fits(self, keys: Collection[Key]) -> None:
        """One record that the registry refuses must not keep the others out."""
        try:
            self._write(keys)
        except RegistryUnavailableError:
            raise
        except DiscoveryError:
            for key in keys if len(keys) > 1 else ():
                try:
                    self._write([key])
                except RegistryUnavailableError:
                    raise
                except DiscoveryError:
                    continue
            if not self._unwritten.isdisjoint(keys):
                raise

    def _note(self, error: DiscoveryError | None) -> None:
        if error and type(error) is not type(self.error) and not self._closed:
            logger.warning(
                "cannot register with %s, and will keep trying: %s", self._backend.description, error
            )
        elif self.error and not error:
            logger.info("in step with %s again", self._backend.description)
        self.error = error
        self._failures = self._failures + 1 if error else 0


def _key_of(registration: object) -> Key:
    if not isinstance(registration, Registration):
        raise ValidationError(f"expected a Registration; got {type(registration).__name__}")
    return registration.key
