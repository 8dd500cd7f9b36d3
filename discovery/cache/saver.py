"""Decides when snapshots go to disk: off the push path, and not for every change of a busy service."""

import threading
from typing import TYPE_CHECKING

from discovery.model import Snapshot
from discovery.scheduler import Scheduler, Task

if TYPE_CHECKING:
    from discovery.cache.disk import DiskCache

LATER_SECONDS = 2.0


class Saver:
    def __init__(self, disk: "DiskCache", scheduler: Scheduler) -> None:
        self._disk, self._scheduler = disk, scheduler
        self._unsaved: dict[str, Snapshot] = {}
        self._planned = Task()
        self._hurrying = False
        self._flushing = threading.Lock()

    def offer(self, snapshot: Snapshot) -> None:
        if snapshot.stale:  # an outage has begun, and a process that starts now needs the last good list
            urgent = snapshot.service_id in self._unsaved
        else:  # a list that is all new leaves nothing of use on disk
            urgent = len(snapshot.changed) == len(snapshot.all_instances) > 0
            self._unsaved[snapshot.service_id] = snapshot
        if urgent and not self._hurrying:
            self._hurrying = True
            self._scheduler.call_soon(self.flush)
        elif not self._planned.function:
            self._planned = self._scheduler.call_later(LATER_SECONDS, self.flush)

    def flush(self) -> None:
        with self._flushing:
            self._planned.cancel()
            self._hurrying = False
            for service_id in list(self._unsaved):
                self._disk.save(self._unsaved.pop(service_id))
