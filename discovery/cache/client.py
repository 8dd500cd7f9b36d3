"""The `DiscoveryClient` that users call: one immutable snapshot for each service, replaced on push."""

import copy
import logging
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from discovery.backend import Backend
from discovery.cache.feeds import NamesFeed, ServiceFeed
from discovery.cache.saver import Saver
from discovery.cache.subscription import QueuedSubscription
from discovery.errors import (
    AuthError,
    ClosedError,
    DiscoveryError,
    RegistryUnavailableError,
    ValidationError,
)
from discovery.interfaces import DiscoveryClient, Listener, Subscription
from discovery.model import EVERY_SERVICE, MAX_NAME_LENGTH, ServiceInstance, Snapshot
from discovery.offloading import off_loop
from discovery.scheduler import Scheduler, jitter, refuse_threads_before_an_unsafe_fork

if TYPE_CHECKING:
    from discovery.cache.disk import DiskCache

logger = logging.getLogger("discovery.cache")

PATIENCE_SECONDS = 1.0
"""How long a first lookup waits for the registry when there is a saved snapshot to fall back on."""
TIDY_SECONDS = 60.0


class CachedClient(DiscoveryClient, Subscription):
    """After a service's first lookup, reads take no lock and do no I/O."""

    def __init__(self, backend: Backend, disk: "DiskCache | None" = None) -> None:
        self._disk = disk
        self._closed = False
        self._snapshots: dict[str, Snapshot] = {}
        self._inherited: dict[str, Snapshot] = {}
        self._subscriptions: dict[str, list[QueuedSubscription]] = {}
        self._feeds: dict[str, ServiceFeed] = {}
        self._names: NamesFeed | None = None
        self.attach(backend)

    def attach(self, backend: Backend) -> None:
        """Start afresh, as a forked child does. What the parent knew is a fallback; subscriptions go on."""
        for feed in self._followers():
            feed.retire()
        self._feeds, self._names = {}, None
        self._backend = backend
        self.order = backend.order
        self.error: DiscoveryError | None = None
        """Why the registry cannot be followed, while that lasts."""
        self._lock = threading.RLock()
        self._scheduler = Scheduler("cache", max_threads=16)
        self._deliveries = Scheduler("listener", max_threads=1024)
        self._inherited |= self._snapshots
        self._snapshots.clear()
        self._failing: dict[str, DiscoveryError] = {}
        self._saver = Saver(self._disk, self._scheduler) if self._disk else None
        self._tidying = False
        for service_id, subscriptions in self._subscriptions.items():
            for subscription in subscriptions:
                subscription.attach(self._deliveries)
            self._follow(service_id)

    @property
    def description(self) -> str:
        return self._backend.description

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        """The instances that may be called."""
        try:
            return self._snapshots[service_id].instances
        except KeyError:
            pass
        return self.snapshot(service_id).instances

    async def aget_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        return (self._snapshots.get(service_id) or await self.asnapshot(service_id)).instances

    def snapshot(self, service_id: str) -> Snapshot:
        """All that is known of the service. Raises if that is nothing and the registry is out of reach."""
        return self._snapshots.get(service_id) or self._fetch(service_id)

    async def asnapshot(self, service_id: str) -> Snapshot:
        return self._snapshots.get(service_id) or await off_loop(self._fetch, service_id)

    def peek(self, service_id: str) -> Snapshot | None:
        """The snapshot if there is one already. Never waits."""
        return self._snapshots.get(service_id)

    def get_services(self) -> Sequence[str]:
        """Asks the registry each time."""
        self._check_open()
        return sorted(self._backend.get_services())

    def cached_services(self) -> set[str]:
        """The services that have instances in memory or on disk, for when the registry cannot be asked."""
        snapshots = self._inherited | self._snapshots
        saved = self._disk.services() if self._disk else []
        return {name for name, snapshot in snapshots.items() if snapshot.known}.union(saved)

    def subscribe(self, service_id: str, listener: Listener) -> Subscription:
        """Waits for the registry's first answer. During an outage it returns, and delivers afterwards."""
        subscription = self.listen(service_id, listener)
        with self._lock:
            feed = self._follow(service_id)
        self._await_answer(feed)
        if isinstance(error := feed.error, AuthError | ValidationError) and not self.peek(service_id):
            subscription.close()
            raise copy.copy(error)
        return subscription

    def listen(self, service_id: str, listener: Listener) -> Subscription:
        """As `subscribe`, without waiting."""
        if not callable(listener) or _is_async(listener):
            raise ValidationError(
                f"listener must be a function, or for asubscribe an async one; got {listener!r:.80}"
            )
        subscription = QueuedSubscription(listener, self._deliveries, partial(self._unsubscribe, service_id))
        with self._lock:
            self._follow(service_id)
            self._subscriptions.setdefault(service_id, []).append(subscription)
            if service_id == EVERY_SERVICE:
                current = [snapshot for snapshot in self._snapshots.values() if snapshot.known]
            else:
                current = [self._snapshots[service_id]] if service_id in self._snapshots else []
            for snapshot in current:
                subscription.offer(snapshot)
        return subscription

    def close(self) -> None:
        self.stop()
        self._scheduler.close()
        self._deliveries.close()

    def stop(self) -> None:
        """The part of `close` that needs no waiting: a thread may be in a call that the backend must end."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._confirm()
            feeds = self._followers()
            subscriptions = [each for group in self._subscriptions.values() for each in group]
        self._scheduler.stop()
        for feed in feeds:
            feed.stop()
        for subscription in subscriptions:
            subscription.close()
        self._snapshots.clear()
        if self._saver:
            self._saver.flush()

    def _followers(self) -> list[ServiceFeed | NamesFeed]:
        return [*self._feeds.values(), *([self._names] if self._names else [])]

    def _check_open(self) -> None:
        refuse_threads_before_an_unsafe_fork()
        if self._closed:
            raise ClosedError(f"the link to {self.description} is closed")

    def _fetch(self, service_id: str) -> Snapshot:
        if service_id == EVERY_SERVICE:
            raise ValidationError(f"service_id {EVERY_SERVICE!r} is only for subscribe")
        feed = self._feed(service_id)
        self._await_answer(feed)
        self._check_open()
        if snapshot := feed.state.snapshot:
            return snapshot
        # A copy: one exception raised again and again would collect every caller's traceback.
        raise copy.copy(feed.error) or RegistryUnavailableError(f"{self.description} did not answer in time")

    def _await_answer(self, feed: ServiceFeed | NamesFeed) -> None:
        deadline = time.monotonic() + self._backend.settings.timeout
        if isinstance(feed, ServiceFeed):
            if not feed.state.snapshot:
                patience = min(PATIENCE_SECONDS, self._backend.settings.timeout)
                feed.answered.wait(feed.started_at + patience - time.monotonic())
                feed.fall_back()
            if feed.state.snapshot:
                return
        feed.answered.wait(max(0, deadline - time.monotonic()))

    def _follow(self, service_id: str) -> ServiceFeed | NamesFeed:
        if service_id != EVERY_SERVICE:
            return self._feed(service_id)
        self._check_open()
        if not self._names:
            self._names = NamesFeed(self._backend, self._scheduler, self._lock, self._follow_listed)
            self._names.start()
        return self._names

    def _follow_listed(self, service_id: str) -> None:
        if _is_name(service_id) and not self._closed:
            self._feed(service_id)

    def _feed(self, service_id: str) -> ServiceFeed:
        if not _is_name(service_id):
            wanted = f"a name of 1 to {MAX_NAME_LENGTH} printable characters"
            raise ValidationError(f"service_id must be {wanted}; got {service_id!r:.80}")
        with self._lock:
            self._check_open()
            if feed := self._feeds.get(service_id):
                return feed
            feed = self._feeds[service_id] = ServiceFeed(
                service_id,
                self._backend,
                self._scheduler,
                self._lock,
                publish=self._publish,
                recall=self._recall,
                report=self._report,
            )
            feed.start()
            if not self._tidying:
                self._tidying = True
                self._scheduler.call_later(jitter(TIDY_SECONDS), self._tidy)
            return feed

    def _unsubscribe(self, service_id: str, subscription: QueuedSubscription) -> None:
        names = None
        with self._lock:
            self._subscriptions[service_id].remove(subscription)
            if not self._subscriptions[service_id]:
                del self._subscriptions[service_id]
                if service_id == EVERY_SERVICE:
                    names, self._names = self._names, None
        if names:
            names.stop()

    def _publish(self, snapshot: Snapshot) -> None:
        self._snapshots[snapshot.service_id] = snapshot
        if not snapshot.stale:
            self._inherited.pop(snapshot.service_id, None)
        if self._saver:
            self._saver.offer(snapshot)
        if snapshot.known or snapshot.removed:
            for subscription in self._subscriptions.get(EVERY_SERVICE, ()):
                subscription.offer(snapshot)
        for subscription in self._subscriptions.get(snapshot.service_id, ()):
            subscription.offer(snapshot)

    def _report(self, service_id: str, error: DiscoveryError | None) -> None:
        if isinstance(error, ValidationError) or self._closed:
            return  # about one name, not about the link
        if error:
            self._failing[service_id] = error
        else:
            self._failing.pop(service_id, None)
        if error and not self.error:
            logger.warning("cannot follow %s; using what was last known: %s", self.description, error)
        elif self.error and not self._failing:
            logger.info("following %s again", self.description)
        self.error = (error or self.error) if self._failing else None

    def _tidy(self) -> None:
        """Forget names that have no instance and no subscriber, so that mistyped ones do not pile up."""
        with self._lock:
            self._confirm()
            wanted = self._subscriptions.keys() | (self._names.names if self._names else ())
            unused = [
                self._feeds.pop(name)
                for name in self._feeds.keys() - wanted
                if self._feeds[name].answered.is_set()
                and not (name in self._snapshots and self._snapshots[name].known)
            ]
            for feed in unused:
                feed.retire()
                self._report(feed.service_id, None)
                self._snapshots.pop(feed.service_id, None)
        for feed in unused:
            feed.stop()
        self._scheduler.call_later(jitter(TIDY_SECONDS), self._tidy)

    def _recall(self, service_id: str) -> Snapshot | None:
        return self._inherited.get(service_id) or (self._disk.load(service_id) if self._disk else None)

    def _confirm(self) -> None:
        """A quiet watch vouches for its snapshot, whose age on disk counts from now."""
        for snapshot in self._snapshots.values():
            if self._saver and snapshot.known and not snapshot.stale:
                self._saver.offer(snapshot)


def _is_name(service_id: object) -> bool:
    sized = isinstance(service_id, str) and 0 < len(service_id) <= MAX_NAME_LENGTH
    return sized and service_id != EVERY_SERVICE and str(service_id).isprintable()


def _is_async(function: object) -> bool:
    import inspect  # slow to import

    return inspect.iscoroutinefunction(function)
