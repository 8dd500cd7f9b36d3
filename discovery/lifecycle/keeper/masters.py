"""What the keeper can see of a server's processes."""

import contextlib
import os
import select
import time
from collections.abc import Collection
from typing import Any

import psutil

NEWCOMER_SECONDS = 20.0
"""How long workers that were told to stop serve on, while it is unclear whether others will follow them."""


class Watched:
    """A process, which is not mistaken for a later one with its id."""

    def __init__(self, pid: int) -> None:
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)

    @property
    def alive(self) -> bool:
        return self._process is not None and _is_alive(self._process)

    def wait(self) -> None:
        """Unlike psutil's, this returns for a zombie too."""
        if self._process and hasattr(os, "pidfd_open"):
            with contextlib.suppress(OSError), open(os.pidfd_open(self._process.pid), "rb") as handle:
                select.select([handle], [], [])
        while self.alive:
            time.sleep(0.05)

    def listens_on(self, addresses: Collection[Any]) -> bool | None:
        """None if the process is another user's."""
        try:
            connections = self._process.net_connections("all") if self._process else []
        except psutil.AccessDenied:
            return None
        except psutil.Error:
            return False
        return any(connection.laddr in addresses for connection in connections)

    def has_newcomer(self, workers: Collection[int]) -> bool:
        """Whether it has a child that is younger than the known workers, and is not one of them."""
        births = {}
        with contextlib.suppress(psutil.Error):
            for child in self._process.children() if self._process else []:
                with contextlib.suppress(psutil.Error):
                    if _is_alive(child) and child.pid != os.getpid():
                        births[child.pid] = child.create_time(), child.pid
        known = [births.pop(pid) for pid in workers if pid in births]
        return bool(known and births) and max(births.values()) > max(known)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
