"""Follows the registry as Eureka's own clients do: one delta fetch serves every watch."""

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from discovery.backend import Cancel, Sink
from discovery.errors import DiscoveryError, RegistryUnavailableError
from discovery.model import ServiceInstance
from discovery.scheduler import Scheduler, jitter

from .._http import HttpLink, Reply
from .catalog import Catalog, Changes
from .records import Listing, ListingReply

T = TypeVar("T")

DELTA_SECONDS = 60.0
"""The oldest copy that a delta may bring up to date. A default server's deltas span three minutes."""
REREAD_SECONDS = 600.0
"""The hash only counts statuses, so the whole registry is read again this often."""
SHARE_FAILURE_SECONDS = 0.5
"""Each followed service tries again on its own. This makes their attempts one request."""


class _Watch:
    def __init__(self, name: str | None, sink: Sink[Any]) -> None:
        self.name = name
        """The service's name in lower case, or None for the names of all."""
        self.sink = sink
        self.listed = False


class Reader:
    def __init__(self, link: HttpLink, base: str, description: str, interval: float, timeout: float) -> None:
        self._link, self._base, self._description = link, base, description
        self._interval, self._timeout = interval, timeout
        self._scheduler = Scheduler("eureka", max_threads=1)
        self._lock = threading.Lock()
        self._catalog = Catalog()
        self._watches: set[_Watch] = set()
        self._polling = False
        self._last_delta = b""
        self._fetched_at = self._reread_at = self._failed_at = -math.inf
        self._failure: DiscoveryError | None = None

    def read(self, query: Callable[[Catalog], T]) -> T:
        """Ask the registry, and answer from the copy."""
        with self._current(max_age=0):
            return query(self._catalog)

    def watch(self, name: str | None, sink: Sink[ServiceInstance] | Sink[str]) -> Cancel:
        watch = _Watch(name, sink)
        self._watches.add(watch)  # before the fetch, so that it hears of a loss which that fetch finds
        try:
            with self._current(max_age=self._interval):
                if watch in self._watches:
                    self._send_list(watch)
                self._plan_poll()
        except BaseException:
            self._watches.discard(watch)
            raise
        return lambda: self._watches.discard(watch)

    def close(self) -> None:
        self._scheduler.close()

    @contextlib.contextmanager
    def _current(self, max_age: float) -> Iterator[None]:
        """Hold the lock, with a copy that is no older than `max_age`."""
        asked_at = time.monotonic()
        if not self._lock.acquire(timeout=self._timeout):
            raise RegistryUnavailableError(f"{self._description} did not answer in time")
        try:
            if self._failure and self._failed_at > asked_at - SHARE_FAILURE_SECONDS:
                raise copy.copy(self._failure)
            if self._failure or self._fetched_at < asked_at - max_age:
                self._refresh(deadline=asked_at + self._timeout)
            yield
        finally:
            self._lock.release()

    def _plan_poll(self) -> None:
        if self._watches and not self._polling:
            self._polling = True
            self._scheduler.call_later(jitter(self._interval), self._poll)

    def _poll(self) -> None:
        with self._lock:
            self._polling = False
            try:
                if self._watches:
                    with contextlib.suppress(DiscoveryError):  # the watches have been told
                        self._refresh(deadline=time.monotonic() + self._timeout)
            finally:
                self._plan_poll()

    def _refresh(self, deadline: float) -> None:
        started_at, changes = time.monotonic(), Changes()
        try:
            self._fetch(changes, deadline)
        except DiscoveryError as error:
            self._failure, self._failed_at = error, time.monotonic()
            for watch in list(self._watches):
                self._end(watch, error)
            raise
        self._failure, self._fetched_at = None, started_at
        if changes:
            for watch in list(self._watches):
                self._send_changes(watch, changes)

    def _fetch(self, changes: Changes, deadline: float) -> None:
        now, size = time.monotonic(), len(self._catalog)
        reply = self._link.request("GET", f"{self._base}/apps/delta", deadline=deadline)
        has_deltas = reply.status != 403  # or it is not ready, which the next request shows
        continuous = now - self._fetched_at < DELTA_SECONDS and now < self._reread_at and not self._failure
        if has_deltas and continuous and reply.status == 200 and reply.body == self._last_delta:
            return  # usual: the server renews its cached answers only every 30 s
        listing = self._listing(reply) if has_deltas else Listing()
        delta = list(listing.entries())
        if has_deltas and continuous:
            self._catalog.apply(delta, changes)
        if not (has_deltas and continuous and self._catalog.hash == listing.hash):
            everything = self._link.request("GET", f"{self._base}/apps/", deadline=deadline, unwell=_unready)
            self._catalog.replace(self._listing(everything).entries(), delta, changes)
            self._reread_at = now + jitter(REREAD_SECONDS)
            if continuous and not has_deltas and len(self._catalog) * 2 >= size:
                changes.lost.clear()  # with no deltas, only its size tells a loss from removals
        self._last_delta = reply.body

    def _listing(self, reply: Reply) -> Listing:
        return self._link.decode(reply, ListingReply, f"list {self._base}/apps").applications

    def _send_list(self, watch: _Watch) -> None:
        watch.listed = True
        if watch.name is None:
            watch.sink.replace(self._catalog.names())
            return
        instances = self._catalog.instances(watch.name)
        watch.sink.replace(instances)
        # The core holds back what a list lacks after an outage. These are known to have left.
        if departed := self._catalog.departed(watch.name) - {each.instance_id for each in instances}:
            watch.sink.update((), departed)

    def _send_changes(self, watch: _Watch, changes: Changes) -> None:
        name = watch.name
        if name in changes.lost:
            self._end(watch, RegistryUnavailableError(f"{self._description} has lost instances of {name!r}"))
        elif not watch.listed:
            return
        elif name is None:
            self._send_list(watch)
        elif name in changes.written or name in changes.removed:
            entries = changes.written.get(name, {}).values()
            written = [instance for entry in entries if (instance := entry.to_instance(name))]
            watch.sink.update(written, changes.removed.get(name, set()) - {i.instance_id for i in written})

    def _end(self, watch: _Watch, error: DiscoveryError) -> None:
        self._watches.discard(watch)
        watch.sink.fail(error)


def _unready(reply: Reply) -> bool:
    """A server that has yet to hear from its peers answers 403."""
    return reply.status in (403, 429) or reply.status >= 500
