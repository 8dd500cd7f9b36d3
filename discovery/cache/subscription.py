"""Delivers snapshots to one listener: in order, and never on the thread that received them."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from discovery.interfaces import Listener, Subscription
from discovery.model import Snapshot
from discovery.scheduler import Scheduler

logger = logging.getLogger("discovery.cache")

_BACKLOG = 256


class QueuedSubscription(Subscription):
    def __init__(
        self, listener: Listener, scheduler: Scheduler, on_close: Callable[["QueuedSubscription"], None]
    ) -> None:
        self._listener = listener
        self._on_close = on_close
        self._closed = False
        self.attach(scheduler)

    def attach(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._lock = threading.Lock()
        self._queue: deque[Snapshot] = deque()
        self._limit = _BACKLOG
        self._delivering = False

    def offer(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._queue.append(snapshot)
            if len(self._queue) > self._limit:
                # A listener that has fallen this far behind skips to each service's newest snapshot.
                self._queue = deque({queued.service_id: queued for queued in self._queue}.values())
                self._limit = 2 * len(self._queue) + _BACKLOG
            if self._delivering:
                return
            self._delivering = True
        self._scheduler.call_soon(self._deliver)

    def _deliver(self) -> None:
        while True:
            with self._lock:
                if self._closed or not self._queue:
                    self._delivering = False
                    return
                snapshot = self._queue.popleft()
            try:
                self._listener(snapshot)
            except BaseException:  # a `CancelledError` or `SystemExit` must not end the subscription either
                logger.exception("a listener of %r failed", snapshot.service_id)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._on_close(self)
