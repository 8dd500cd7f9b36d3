"""Blocking queries. Each holds a connection, so only the first few services get one of their own."""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container

from discovery.backend import Cancel, Sink
from discovery.errors import DiscoveryError, RegistryUnavailableError
from discovery.model import ServiceInstance
from discovery.scheduler import Scheduler, Task

from .._http import Reply
from .api import Agents, fits_path
from .catalog import Catalog, Read
from .grace import Grace
from .records import Entry

# A query's end is the only sign that the agent is alive, but it brings the whole list again.
_MIN_WAIT, _MAX_WAIT, _BYTES_PER_SECOND = 4.0, 55.0, 100_000
_MIN_PAUSE = 0.02
_SWEEP_PAUSE = 0.01


class _Query:
    """Repeats one blocking query on one agent, until it fails or is cancelled."""

    def __init__(
        self,
        agents: Agents,
        read: Read,
        on_change: Callable[[Reply], object],
        on_failure: Callable[[DiscoveryError], None],
    ) -> None:
        self._agents, self._read = agents.branch(), read
        self._on_change, self._on_failure = on_change, on_failure
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        self._cancelled.set()
        self._agents.link.close()

    def run(self) -> None:
        failure = DiscoveryError(f"a watch on {self._agents.url} failed unexpectedly")
        try:
            self._follow()
        except DiscoveryError as error:
            failure = error
        finally:
            self._agents.link.close()
            if not self._cancelled.is_set():
                self._on_failure(failure)

    def _follow(self) -> None:
        reply, index = self._read(self._agents.ask()), 0
        while True:
            started, last = time.monotonic(), index
            index = self._index(reply)
            if index < last:
                raise RegistryUnavailableError(f"{self._agents.url} went back to an earlier state")
            if index > last:
                self._on_change(reply)
            # Changes that come in a burst are read together, and a large list is read less often.
            if self._cancelled.wait(max(_MIN_PAUSE, min(1.0, time.monotonic() - started))):
                return
            wait = min(_MAX_WAIT, _MIN_WAIT + len(reply.body) / _BYTES_PER_SECOND)
            client = self._agents.ask(reply.address, wait=wait * 17 / 16)  # Consul adds up to a sixteenth
            reply = self._read(client, index=index, wait=f"{wait:.1f}s")
            if self._index(reply) == index:  # a proxy may answer at once
                self._cancelled.wait(started + 1 - time.monotonic())

    def _index(self, reply: Reply) -> int:
        index = self._agents.require(reply, "answer a watch").headers.get("X-Consul-Index", "")
        if not index.isdecimal():
            raise RegistryUnavailableError(f"{self._agents.url} does not answer as Consul does")
        return max(1, int(index))


class _Watch:
    """Reports one service's lists to one sink."""

    def __init__(self, name: str, sink: Sink[ServiceInstance], grace: Grace, scheduler: Scheduler) -> None:
        self.name, self.grace = name, grace
        self._sink, self._scheduler = sink, scheduler
        self._lock = threading.RLock()
        self._timer = Task()
        self._entries: dict[str, Entry] = {}
        self._over = False

    def report(self, read: Callable[[], dict[str, Entry]]) -> None:
        with self._lock:  # around the read too, so that an older list never follows a newer
            self._timer.cancel()
            entries = read()
            if self._over:
                return
            instances, end = self.grace.apply(entries, time.monotonic())
            self._entries = entries if end else {}
            if end:
                self._timer = self._scheduler.call_later(end - time.monotonic(), self._end_grace)
            self._sink.replace(instances, stale=end is not None)

    def _end_grace(self) -> None:
        with self._lock:
            if self._entries:
                self.report(lambda: self._entries)

    def fail(self, error: DiscoveryError) -> None:
        self.stop()
        self.grace.restart()
        self._sink.fail(error)

    def stop(self) -> None:
        self._over = True
        self._timer.cancel()


class _Crowd:
    """Follows any number of services over two blocking queries, and reads again those that changed.

    The query on checks names the services whose instances came, went or changed health. The query on the
    catalog says only that something changed, such as an entry with no check, and starts a paced sweep.
    """

    def __init__(self, agents: Agents, catalog: Catalog, scheduler: Scheduler) -> None:
        self.over = False
        self._catalog, self._scheduler = catalog, scheduler
        self._lock = threading.Lock()
        self._watches: set[_Watch] = set()
        self._urgent: dict[_Watch, None] = {}
        self._sweep: dict[_Watch, None] = {}
        self._reading = False
        self._checks: dict[str, int] | None = None
        self._queries = [
            _Query(agents, catalog.read_checks, self._on_checks, self._fail),
            _Query(agents, catalog.read_names, lambda reply: self._enqueue(self._sweep), self._fail),
        ]
        self._started = False

    def add(self, watch: _Watch) -> bool:
        with self._lock:
            if self.over:
                return False
            self._watches.add(watch)
            started, self._started = self._started, True
        for query in () if started else self._queries:
            self._scheduler.call_soon(query.run)
        return True

    def remove(self, watch: _Watch) -> None:
        with self._lock:
            self._watches.discard(watch)
            self._urgent.pop(watch, None)
            self._sweep.pop(watch, None)
            self.over = self.over or not self._watches
        for query in self._queries if self.over else ():
            query.cancel()

    def _fail(self, error: DiscoveryError) -> None:
        with self._lock:
            self.over = True
            watches = list(self._watches)
        for watch in watches:
            self.remove(watch)
            watch.fail(error)

    def _on_checks(self, reply: Reply) -> None:
        states: defaultdict[str, set[tuple[str, str, int]]] = defaultdict(set)
        for check in self._catalog.checks_in(reply):
            states[check.service_name].add((check.node, check.id, check.modify_index))
        old, new = self._checks, {name: hash(frozenset(state)) for name, state in states.items()}
        self._checks = new
        if old is None or old.get("") != new.get(""):  # a node's own checks bear on any service
            self._enqueue(self._urgent)
        else:
            self._enqueue(self._urgent, {name for name, _ in old.items() ^ new.items()})

    def _enqueue(self, queue: dict[_Watch, None], names: Container[str] | None = None) -> None:
        with self._lock:
            queue.update((watch, None) for watch in self._watches if names is None or watch.name in names)
            reading, self._reading = self._reading, True
        if not reading:
            self._scheduler.call_soon(self._read_next)

    def _read_next(self) -> None:
        with self._lock:
            watch = next(iter(self._urgent or self._sweep), None)
            if watch is None:
                self._reading = False
                return
            self._urgent.pop(watch, None)
            self._sweep.pop(watch, None)
        try:
            watch.report(lambda: self._catalog.entries(watch.name))
        except RegistryUnavailableError as error:
            self._fail(error)
        except DiscoveryError as error:
            watch.fail(error)
        finally:
            self._scheduler.call_later(0 if self._urgent else _SWEEP_PAUSE, self._read_next)


class Watches:
    def __init__(self, agents: Agents, catalog: Catalog, own_queries: int, hold_back: float) -> None:
        self._agents, self._catalog, self._hold_back = agents, catalog, hold_back
        self._scheduler = Scheduler("consul", max_threads=2 * own_queries + 32)
        self._slots = threading.Semaphore(own_queries)
        self._lock = threading.Lock()
        self._crowd: _Crowd | None = None
        self._graces: dict[str, Grace] = {}  # handed from each watch of a service to the next

    def watch(self, name: str, sink: Sink[ServiceInstance]) -> Cancel:
        if not fits_path(name):
            sink.replace(())
            return lambda: None
        watch = _Watch(name, sink, self._graces.pop(name, Grace(self._hold_back)), self._scheduler)
        leave = self._alone(watch) if self._slots.acquire(blocking=False) else self._in_crowd(watch)

        def cancel() -> None:
            watch.stop()
            leave()
            if watch.grace:
                self._graces[name] = watch.grace

        return cancel

    def watch_names(self, sink: Sink[str]) -> Cancel:
        catalog = self._catalog
        query = _Query(
            self._agents, catalog.read_names, lambda reply: sink.replace(catalog.names_in(reply)), sink.fail
        )
        self._scheduler.call_soon(query.run)
        return query.cancel

    def close(self) -> None:
        self._scheduler.close()

    def _alone(self, watch: _Watch) -> Cancel:
        query = _Query(
            self._agents,
            functools.partial(self._catalog.read_service, watch.name),
            lambda reply: watch.report(lambda: self._catalog.entries_in(watch.name, reply)),
            watch.fail,
        )
        self._scheduler.call_soon(query.run)

        def leave() -> None:
            query.cancel()
            self._slots.release()

        return leave

    def _in_crowd(self, watch: _Watch) -> Cancel:
        with self._lock:
            while not (self._crowd and self._crowd.add(watch)):
                self._crowd = _Crowd(self._agents, self._catalog, self._scheduler)
            crowd = self._crowd
        try:
            watch.report(lambda: self._catalog.entries(watch.name))
        except DiscoveryError as error:
            watch.fail(error)
        return functools.partial(crowd.remove, watch)
