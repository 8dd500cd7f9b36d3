"""The two things that the cache follows: one service's instances, and the names of all services."""

import threading
from collections.abc import Callable, Iterable

from discovery.backend import Backend, Cancel, Sink
from discovery.cache.follower import Follower
from discovery.cache.state import ServiceState
from discovery.errors import AuthError, DiscoveryError
from discovery.model import Policy, ServiceInstance, Snapshot
from discovery.scheduler import Scheduler, Task

RETURN_SECONDS = 2.0
"""How long running providers take to register again with a registry that has come back empty."""


class ServiceFeed(Follower[ServiceInstance]):
    def __init__(
        self,
        service_id: str,
        backend: Backend,
        scheduler: Scheduler,
        lock: threading.RLock,
        *,
        publish: Callable[[Snapshot], None],
        recall: Callable[[str], Snapshot | None],
        report: Callable[[str, DiscoveryError | None], None],
    ) -> None:
        super().__init__(backend, scheduler, lock)
        self.service_id = service_id
        self.state = ServiceState(service_id)
        self._publish, self._recall, self._report = publish, recall, report
        self._release = Task()

    def fall_back(self) -> None:
        """Serve an earlier process's snapshot while the registry is silent, but not if it refused us."""
        if self._may_fall_back and (saved := self._recall(self.service_id)):
            with self._lock:
                if self._may_fall_back:
                    self._emit(self.state.replace(saved.all_instances, saved.policy, True, hold_back=False))

    @property
    def _may_fall_back(self) -> bool:
        return not (self.state.snapshot or self._withholding or isinstance(self.error, AuthError))

    def _watch(self, sink: Sink[ServiceInstance]) -> Cancel | None:
        return self._backend.watch(self.service_id, sink)

    def _poll(self) -> Iterable[ServiceInstance]:
        return self._backend.get_instances(self.service_id)

    def _on_list(self, items: Iterable[ServiceInstance], policy: Policy | None, stale: bool) -> None:
        if not (items or self.state.snapshot or self._withholding) and self._recall(self.service_id):
            return self._withhold(policy, stale)
        if (seconds := self._backend.settings.hold_back) is None:
            seconds = self._backend.default_hold_back
        hold_back = self._backend.remote and seconds > 0 and self.error is not None
        self._emit(self.state.replace(items, policy, stale, hold_back=hold_back))
        if hold_back and self.state.held:
            self._release = self._scheduler.call_later(seconds, self._release_held)
        return self._report(self.service_id, None)

    def _withhold(self, policy: Policy | None, stale: bool) -> None:
        """An earlier process knew instances, and the registry has none: it may have just come back empty.

        Serving the saved ones could revive the dead, so the first answer waits for the living instead.
        """

        def give_up() -> None:
            with self._lock:
                if self._withholding:
                    self._on_change((), (), None, stale)

        self.state.policy, self._withholding = policy or self.state.policy, True
        seconds = min(RETURN_SECONDS, 0.7 * self._backend.settings.timeout)
        self._release = self._scheduler.call_later(seconds, give_up)
        self._report(self.service_id, None)

    def _on_change(
        self, changed: Iterable[ServiceInstance], removed: Iterable[str], policy: Policy | None, stale: bool
    ) -> None:
        self._emit(self.state.update(changed, removed, policy, stale))

    def _on_failure(self, error: DiscoveryError) -> None:
        self._release.cancel()  # only time with a working registry counts against a missing instance
        self._withholding = False
        self._emit(self.state.mark_stale())
        self._report(self.service_id, error)

    def _release_held(self) -> None:
        with self._lock:
            if self.error is None:
                self._emit(self.state.release())

    def _emit(self, snapshot: Snapshot | None) -> None:
        if snapshot and not self._stopped:
            self._withholding = False
            self._publish(snapshot)
            if not self.answered.is_set():
                self.answered.set()


class NamesFeed(Follower[str]):
    def __init__(
        self, backend: Backend, scheduler: Scheduler, lock: threading.RLock, follow: Callable[[str], object]
    ) -> None:
        super().__init__(backend, scheduler, lock)
        self.names: set[str] = set()
        self._follow = follow

    def _watch(self, sink: Sink[str]) -> Cancel | None:
        return self._backend.watch_services(sink)

    def _poll(self) -> Iterable[str]:
        return self._backend.get_services()

    def _on_list(self, items: Iterable[str], policy: Policy | None, stale: bool) -> None:
        self.names = set()
        self._on_change(items, (), policy, stale)

    def _on_change(
        self, changed: Iterable[str], removed: Iterable[str], policy: Policy | None, stale: bool
    ) -> None:
        self.names.difference_update(removed)
        for name in changed:
            self.names.add(name)
            self._follow(name)

    def _on_failure(self, error: DiscoveryError) -> None:
        """Each service's own feed marks it stale."""
