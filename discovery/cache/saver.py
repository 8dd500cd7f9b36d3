"""Decides when snapshots go to disk: off the push path, and not for every change of a busy service."""

import threading
import time
from typing import TYPE_CHECKING

from discovery.model import Snapshot
from discovery.scheduler import Scheduler

if TYPE_CHECKING:
    from discovery.cache.disk import DiskCache

SOON_SECONDS = 0.2
APART_SECONDS = 5.0


class Saver:
    def __init__(self, disk: "DiskCache", scheduler: Scheduler) -> None:
        self._disk, self._scheduler = disk, scheduler
        self._unsaved: dict[str, Snapshot] = {}
        self._saved_at = float("-inf")
        self._planned = False
        self._flushing = threading.Lock()

    def offer(self, snapshot: Snapshot) -> None:
        if snapshot.stale:
            # An outage has begun, and a process that starts now needs the last good list.
            if snapshot.service_id in self._unsaved:
                self._scheduler.call_soon(self.flush)
            return
        self._unsaved[snapshot.service_id] = snapshot
        if not self._planned:
            self._planned = True
            delay = max(SOON_SECONDS, self._saved_at + APART_SECONDS - time.monotonic())
            self._scheduler.call_later(delay, self.flush)

    def flush(self) -> None:
        with self._flushing:
            self._planned, self._saved_at = False, time.monotonic()
            for service_id in list(self._unsaved):
                self._disk.save(self._unsaved.pop(service_id))
