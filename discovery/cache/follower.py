"""Keeps one watch alive, or polls in its place."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

from discovery.backend import Backend, Cancel, Sink
from discovery.errors import DiscoveryError, RegistryUnavailableError
from discovery.model import Policy
from discovery.scheduler import Scheduler, Task, backoff, jitter

logger = logging.getLogger("discovery.cache")

T = TypeVar("T")

REREAD_SECONDS = 300.0
"""A watch is started afresh this often, in case it has missed something."""


class Follower(ABC, Generic[T]):
    """Subclasses say what to follow. Their `_on_*` methods run in order, under the lock."""

    def __init__(self, backend: Backend, scheduler: Scheduler, lock: threading.RLock) -> None:
        self.error: DiscoveryError | None = None
        self.answered = threading.Event()
        """Set by the first list or failure."""
        self.started_at = time.monotonic()
        self._withholding = False
        self._backend = backend
        self._scheduler = scheduler
        self._lock = lock
        self._sink: _CurrentSink[T] | None = None
        self._cancel: Cancel | None = None
        self._timer = Task()
        self._failures = 0
        self._stopped = False

    @abstractmethod
    def _watch(self, sink: Sink[T]) -> Cancel | None: ...

    @abstractmethod
    def _poll(self) -> Iterable[T]: ...

    @abstractmethod
    def _on_list(self, items: Iterable[T], policy: Policy | None, stale: bool) -> None:
        """`error` is still set if this is the first list after a failure."""

    @abstractmethod
    def _on_change(
        self, changed: Iterable[T], removed: Iterable[str], policy: Policy | None, stale: bool
    ) -> None: ...

    @abstractmethod
    def _on_failure(self, error: DiscoveryError) -> None: ...

    def start(self) -> None:
        with self._lock:
            self._plan(0)

    def retire(self) -> None:
        """The part of `stop` that may run under the lock: nothing is reported after it."""
        self._stopped, self._sink = True, None
        self._timer.cancel()

    def stop(self) -> None:
        with self._lock:
            self.retire()
            cancel, self._cancel = self._cancel, None
        self.answered.set()
        if cancel:
            cancel()

    def _plan(self, delay: float) -> None:
        self._timer.cancel()
        self._timer = self._scheduler.call_later(delay, self._connect)

    def _connect(self) -> None:
        with self._lock:
            if self._stopped:
                return
            self._timer.cancel()
            self._sink = sink = _CurrentSink(self)
            cancel, self._cancel = self._cancel, None
        try:
            if cancel:
                cancel()
            if cancel := self._watch(sink):
                self._watching(sink, cancel)
            else:
                sink.polled = True
                sink.replace(self._poll())
        except DiscoveryError as error:
            sink.fail(error)
        except Exception as error:  # a fault in the backend must not end the watch for good
            if not self._failures:
                logger.exception("%s failed unexpectedly", self._backend.description)
            sink.fail(DiscoveryError(f"{self._backend.description} failed unexpectedly: {error!r}"))

    def _watching(self, sink: "_CurrentSink[T]", cancel: Cancel) -> None:
        with self._lock:
            if self._sink is sink:
                self._cancel = cancel
                if not sink.listed:
                    self._timer = self._scheduler.call_later(self._backend.settings.timeout, sink.give_up)
                return
        cancel()


class _CurrentSink(Generic[T]):
    """Passes on one watch's reports, until another watch has taken its place."""

    def __init__(self, follower: Follower[T]) -> None:
        self._follower = follower
        self.listed = False
        self.polled = False

    def replace(self, items: Iterable[T], *, policy: Policy | None = None, stale: bool = False) -> None:
        follower, items = self._follower, list(items)
        with follower._lock:
            if follower._sink is not self:
                return
            follower._on_list(items, policy, stale)
            follower.error = None
            if self.polled or self.listed:
                follower._failures = 0
            if not self.listed:
                self.listed = True
                follower._plan(jitter(follower._backend.poll_interval if self.polled else REREAD_SECONDS))
            if not follower._withholding:
                follower.answered.set()

    def update(
        self,
        changed: Iterable[T],
        removed: Iterable[str],
        *,
        policy: Policy | None = None,
        stale: bool = False,
    ) -> None:
        follower = self._follower
        with follower._lock:
            if follower._sink is self and self.listed:
                follower._on_change(changed, removed, policy, stale)
                # Not at the first list: a watch that breaks right after it would otherwise spin.
                follower._failures = 0

    def give_up(self) -> None:
        with self._follower._lock:
            if not self.listed:
                self.fail(
                    RegistryUnavailableError(f"{self._follower._backend.description} did not answer in time")
                )

    def fail(self, error: DiscoveryError) -> None:
        follower = self._follower
        with follower._lock:
            if follower._sink is not self:
                return
            follower._sink = None
            follower._on_failure(error)
            follower.error = error
            follower._plan(backoff(follower._failures))
            follower._failures += 1
        follower.answered.set()
