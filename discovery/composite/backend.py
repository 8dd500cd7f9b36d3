"""A backend made of links, each with its own reconciler and cache, so that each fails on its own."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

from discovery.backend import Backend, Cancel, Sink, load_backend
from discovery.composite.merge import Merger
from discovery.errors import (
    ClosedError,
    ConfigurationError,
    DiscoveryError,
    NotRegisteredError,
    RegistryUnavailableError,
    UnsupportedError,
    ValidationError,
)
from discovery.interfaces import Listener
from discovery.link import Link
from discovery.model import EVERY_SERVICE, NO_POLICY, Registration, ServiceInstance, Snapshot
from discovery.scheduler import Scheduler
from discovery.settings import Settings
from discovery.url import RegistryUrl

T = TypeVar("T")

GRACE_SECONDS = 0.5
"""How long the other registries get once one has answered."""


class CompositeBackend(Backend):
    remote = False  # each link holds back and saves for itself

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        super().__init__(url, settings)
        backends = [load_backend(RegistryUrl.parse(text, settings), settings) for text in settings.url]
        self.links = [Link(backend) for backend in sorted(backends, key=lambda backend: backend.order)]
        self._sources = {name: self._links_named(name, source) for name, source in settings.sources.items()}
        self._readers = Scheduler("composite", max_threads=256)
        # One thread for each registry: a write that nobody waits for any longer is still in order.
        self._writers = {link: Scheduler("composite", 1) for link in self.links if link.backend.writable}
        self._closed = False
        self.writable = bool(self._writers)
        self.default_drain = max(backend.default_drain for backend in backends)

    @property
    def description(self) -> str:
        return " and ".join(link.backend.description for link in self.links)

    def _links_named(self, service_id: str, source: str) -> list[Link]:
        links = [link for link in self.links if source in (link.backend.url.scheme, str(link.backend.url))]
        if not links:
            raise ConfigurationError(
                f"sources: {service_id!r} must name the scheme or the URL of one of {self.description}"
            )
        return links

    # Reading

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        links = self._sources.get(service_id, self.links)
        lists = self._answers(self._start(links, lambda link: link.backend.get_instances(service_id)), any)
        return self._merger().merge(
            [Snapshot(service_id=service_id, all_instances=tuple(one)) for one in lists]
        )

    def get_services(self) -> Sequence[str]:
        lists = self._answers(self._start(self.links, lambda link: link.backend.get_services()), any)
        return list({name for names in lists for name in names})

    def watch(self, service_id: str, sink: Sink[ServiceInstance]) -> Cancel:
        links = self._sources.get(service_id, self.links)
        merger, lock = self._merger(), threading.RLock()

        def report(trigger: Snapshot | None = None) -> None:
            with lock:
                known = {link: snapshot for link in links if (snapshot := link.client.peek(service_id))}
                snapshots = list(known.values())
                governed = [snapshot for link, snapshot in known.items() if link.backend.governs]
                sink.replace(
                    merger.merge(snapshots, trigger, governed),
                    policy=next((each.policy for each in snapshots if each.policy != NO_POLICY), NO_POLICY),
                    stale=len(snapshots) < len(links) or any(each.stale for each in snapshots),
                )

        lookups = self._start(links, lambda link: link.client.snapshot(service_id))
        self._answers(lookups, lambda snapshots: any(snapshot.known for snapshot in snapshots))
        report()
        return _listen(links, service_id, report)

    def watch_services(self, sink: Sink[str]) -> Cancel:
        # Names only join here. One that has left is dropped when the core next starts the watch afresh.
        sink.replace(self.get_services())
        return _listen(self.links, EVERY_SERVICE, lambda snapshot: sink.update([snapshot.service_id], ()))

    def _merger(self) -> Merger:
        return Merger(first_only=self.settings.composite == "first")

    # Writing

    def check(self, registration: Registration) -> None:
        for link in self._writers:
            link.backend.check(registration)

    def register(self, registration: Registration) -> None:
        self.register_all([registration])

    def register_all(self, registrations: Iterable[Registration]) -> None:
        batch = list(registrations)
        self._write(lambda link: link.registry.register_all(batch, keep_trying=True))

    def deregister(self, registration: Registration) -> None:
        self.deregister_all([registration])

    def deregister_all(self, registrations: Sequence[Registration]) -> None:
        self._write(lambda link: link.registry.deregister_all(registrations))

    def _write(self, write: Callable[[Link], None]) -> None:
        """One acknowledgement will do: the other links keep trying."""
        if not self._writers:
            raise UnsupportedError(f"{self.description} are read-only")
        self._check_open()
        self._answers([_submit(writer, write, link) for link, writer in self._writers.items()], bool)

    def set_drained(self, service_id: str, instance_id: str, drained: bool) -> None:
        """Every registry that lists the instance and has drains must take it: each has callers of its own."""
        calls = self._start(
            self.links, lambda link: link.backend.set_drained(service_id, instance_id, drained)
        )
        done = [
            link.backend.description
            for link, call in zip(self.links, calls, strict=True)
            if not call.exception()
        ]
        errors = [error for call in calls if (error := call.exception())]
        for error in sorted(
            errors, key=lambda e: (isinstance(e, UnsupportedError), isinstance(e, NotRegisteredError))
        ):
            if not done:
                raise error
            if not isinstance(error, UnsupportedError | NotRegisteredError):
                raise type(error)(
                    f"changed in {' and '.join(done)}, but not everywhere, so try again: {error}"
                )

    def abandon(self) -> None:
        for link in self.links:
            link.backend.abandon()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            wait([_submit(self._readers, Link.close, link) for link in self.links], self.settings.timeout)
        except RuntimeError:  # Python 3.12 starts no thread at exit
            for link in self.links:
                link.close()
        for scheduler in (self._readers, *self._writers.values()):
            scheduler.close()

    # Asking every registry at once

    def _check_open(self) -> None:
        """A closed scheduler drops a call, whose answer would be awaited for ever."""
        if self._closed:
            raise ClosedError(f"the links to {self.description} are closed")

    def _start(self, links: Iterable[Link], call: Callable[[Link], T]) -> list[Future[T]]:
        self._check_open()
        return [_submit(self._readers, call, link) for link in links]

    def _answers(self, calls: list[Future[T]], useful: Callable[[list[T]], bool]) -> list[T]:
        """The results of the calls that succeed in time, in order. Raises if there is none."""

        def results() -> list[T]:
            return [call.result() for call in calls if call.done() and not call.exception()]

        # A little short of the timeout, so that a silent registry does not cost the others' answers.
        deadline = time.monotonic() + 0.8 * self.settings.timeout
        pending = set(calls)
        while pending and (left := deadline - time.monotonic()) > 0:
            pending = wait(pending, left, FIRST_COMPLETED).not_done
            if useful(results()):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        errors = [error for call in calls if call.done() and (error := call.exception())]
        for error in errors:
            if isinstance(error, ValidationError) or not isinstance(error, DiscoveryError) or not results():
                raise error
        if not results():
            raise RegistryUnavailableError(f"{self.description} did not answer in time")
        return results()


def _listen(links: Iterable[Link], service_id: str, listener: Listener) -> Cancel:
    subscriptions = contextlib.ExitStack()
    for link in links:
        subscriptions.enter_context(link.client.listen(service_id, listener))
    return subscriptions.close


def _submit(scheduler: Scheduler, call: Callable[[Link], T], link: Link) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call(link))
        except Exception as error:
            future.set_exception(error)

    scheduler.call_soon(run)
    return future
