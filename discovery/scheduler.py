"""Timers and background work, on daemon threads that exist only while they are needed.

`concurrent.futures` will not do: it has no timers, blocks the interpreter's exit and refuses work during it.
"""

import heapq
import itertools
import logging
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from discovery.errors import ConfigurationError

logger = logging.getLogger("discovery")

_IDLE_SECONDS = 30.0


def jitter(seconds: float) -> float:
    """Up to a quarter less, so that a fleet does not act in step."""
    return seconds * random.uniform(0.75, 1.0)


def backoff(failures: int) -> float:
    """The wait before the next attempt. The low cap is what gets a fleet listed again within seconds."""
    return jitter(min(1.0, 0.025 * 2.0 ** min(failures, 10)))


def park_if_forked(pid: int) -> None:
    """Under gevent a thread survives a fork. It must not do its parent's work, and cannot be ended."""
    if os.getpid() != pid:
        threading.Event().wait()


def refuse_threads_before_an_unsafe_fork() -> None:
    """By default uWSGI forks without telling Python, and a thread in its master can then hang a worker."""
    uwsgi: Any = sys.modules.get("uwsgi")
    if not hasattr(uwsgi, "masterpid") or uwsgi.worker_id() or "py-call-uwsgi-fork-hooks" in uwsgi.opt:
        return
    if uwsgi.masterpid() == os.getpid() or (not uwsgi.masterpid() and uwsgi.numproc > 1):
        raise ConfigurationError(
            "to use the registry while the app is imported, as a lookup there or fail_fast does, "
            "start uWSGI with --py-call-uwsgi-fork-hooks or --lazy-apps: its workers could hang otherwise"
        )


class Task:
    __slots__ = ("function",)

    def __init__(self, function: Callable[[], object] | None = None) -> None:
        self.function = function

    def cancel(self) -> None:
        self.function = None


class Scheduler:
    """Runs tasks when they are due. One that blocks delays no other, up to `max_threads`."""

    def __init__(self, name: str, max_threads: int) -> None:
        self._name = f"discovery-{name}"
        self._max_threads = max_threads
        self._lock = threading.RLock()
        self._condition = threading.Condition(self._lock)
        self._queue: list[tuple[float, int, Task]] = []
        self._sequence = itertools.count()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._closed = False
        self._pid = os.getpid()

    def call_soon(self, function: Callable[[], object]) -> Task:
        return self.call_later(0, function)

    def call_later(self, delay: float, function: Callable[[], object]) -> Task:
        task = Task(function)
        with self._lock:
            if self._closed:
                return task
            heapq.heappush(self._queue, (time.monotonic() + delay, next(self._sequence), task))
            spare = self._wake()
        if spare:
            spare.start()
        return task

    def stop(self) -> None:
        """Drop what has not started, and take nothing more."""
        with self._lock:
            self._closed = True
            self._queue.clear()
            self._condition.notify_all()

    def close(self, timeout: float = 1.0) -> None:
        """Stop, and wait for the tasks that are running."""
        self.stop()
        deadline = time.monotonic() + timeout
        for thread in self._threads - {threading.current_thread()}:
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))

    def _wake(self) -> threading.Thread | None:
        """See that a thread minds the queue. Start the new one outside the lock: under gevent that yields."""
        if self._idle:
            self._condition.notify()
        elif len(self._threads) < self._max_threads:
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            self._threads.add(thread)
            self._idle += 1
            return thread
        return None

    def _work(self) -> None:
        while True:
            with self._lock:
                task = self._next_task()
                self._idle -= 1
                if task is None:
                    if not self._closed:
                        self._threads.discard(threading.current_thread())
                    if self._queue:
                        self._condition.notify()
                    return
                spare = self._wake() if self._queue else None
            try:
                if spare:
                    spare.start()
                if function := task.function:
                    function()
            except BaseException:
                logger.exception("a background task failed")
            function = task = None  # an idle thread keeps nothing alive
            with self._lock:
                self._idle += 1

    def _next_task(self) -> Task | None:
        retire_at = time.monotonic() + _IDLE_SECONDS
        while not self._closed:
            park_if_forked(self._pid)
            now = time.monotonic()
            while self._queue and self._queue[0][2].function is None:
                heapq.heappop(self._queue)
            due = self._queue[0][0] if self._queue else float("inf")
            if due <= now:
                return heapq.heappop(self._queue)[2]
            if now >= retire_at and (self._idle > 1 or not self._queue):
                break
            self._condition.wait(min(due - now, _IDLE_SECONDS))
        return None
