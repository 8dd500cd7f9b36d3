"""Chooses an instance for each call, from the cache's snapshots."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from discovery.balancing.filters import Filter
from discovery.balancing.names import host_rule, name_for
from discovery.balancing.pick import Pick
from discovery.balancing.roster import Hint, Roster
from discovery.balancing.service import Listener, Service, no_instances
from discovery.balancing.settings import BalancingSettings
from discovery.balancing.strategies import ChooseFunction, Clock, rng
from discovery.errors import ConfigurationError, DiscoveryError, NoInstancesError, RegistryUnavailableError
from discovery.model import ServiceInstance, Snapshot
from discovery.offloading import off_loop
from discovery.scheduler import Scheduler

if TYPE_CHECKING:
    from discovery.cache import CachedClient
    from discovery.settings import Settings

LISTING_SECONDS = 0.25
"""The registry is asked for its names, to find one that differs in case, at most this often."""
ALIAS_SECONDS = 10.0
"""How long such a name is used before it is checked again, in the background."""


class Balancer:
    def __init__(self, client: "CachedClient", settings: "Settings", clock: Clock = time.monotonic) -> None:
        self.client = client
        self.is_service_host: Callable[[str], bool] = (
            host_rule(settings.balanced_hosts, settings.plain_hosts)
            if settings.enabled
            else lambda host: False
        )
        self._settings, self._clock = settings, clock
        self._peek = client.peek
        self._listeners: list[Listener] = []
        self._strategies: dict[str | None, ChooseFunction] = {}
        self._filters: dict[str | None, Sequence[Filter]] = {}
        self._aliases: dict[str, tuple[str, float]] = {}
        self._reset()
        if settings.metrics:
            from discovery.metrics import observe

            observe(self)

    def choose(self, service_id: str, *, key: str | None = None, hint: Hint | None = None) -> ServiceInstance:
        """One instance, or `NoInstancesError`. `key` makes calls sticky; `hint` prefers some metadata."""
        return (self._current(service_id) or self.service(service_id)).select(key, hint).instance

    async def achoose(
        self, service_id: str, *, key: str | None = None, hint: Hint | None = None
    ) -> ServiceInstance:
        return (await self.aservice(service_id)).select(key, hint).instance

    def pick(
        self,
        service_id: str,
        *,
        key: str | None = None,
        hint: Hint | None = None,
        avoid: Iterable[ServiceInstance] = (),
    ) -> Pick:
        """`choose` for `with` or `async with`: the outcome counts towards load, latency and ejection."""
        return Pick(self, service_id, key, hint, avoid)

    def configure(
        self,
        service_id: str | None = None,
        *,
        strategy: ChooseFunction | None = None,
        filters: Sequence[Filter] | None = None,
    ) -> None:
        """Use functions of your own, for one service or for all. What was learnt of them is forgotten."""
        for function in (*filter(None, [strategy]), *(filters or ())):
            if not callable(function):
                raise ConfigurationError(f"a strategy or filter must be a function; got {function!r:.80}")
        with self._lock:
            if strategy:
                self._strategies[service_id] = strategy
            if filters is not None:
                self._filters[service_id] = tuple(filters)
            for name in [service_id] if service_id else list(self.services):
                self.services.pop(name, None)

    def add_listener(self, listener: Listener) -> None:
        """Call `listener(event)` for each event in `discovery.balancing.events`, on the caller's thread."""
        self._listeners.append(listener)

    def remove_listener(self, listener: Listener) -> None:
        self._listeners.remove(listener)

    def service(self, service_id: str) -> Service:
        return self._current(service_id) or self._refreshed(self.client.snapshot(service_id))

    async def aservice(self, service_id: str) -> Service:
        return self._current(service_id) or self._refreshed(await self.client.asnapshot(service_id))

    def service_at(self, host: str) -> Service:
        """The service that a URL's host means."""
        return self.ready_service_at(host) or self.service(self._resolve(host))

    async def aservice_at(self, host: str) -> Service:
        return self.ready_service_at(host) or await off_loop(self.service_at, host)

    def ready_service_at(self, host: str) -> Service | None:
        """The same, if that needs no waiting."""
        if service := self._current(host):
            return service
        snapshot = self._peek(host)
        if not (snapshot and snapshot.known) and (alias := self._aliases.get(host)):
            name, expires = alias
            if self._clock() > expires:
                self._aliases[host] = name, self._clock() + ALIAS_SECONDS
                self.scheduler.call_soon(lambda: self._check_alias(host))
            if service := self._current(name):
                return service
            snapshot = self._peek(name)
        return self._refreshed(snapshot) if snapshot and snapshot.known else None

    def after_fork(self) -> None:
        """A forked child has none of its parent's calls in flight, and takes its own turns."""
        rng.seed()
        self._reset()

    def close(self) -> None:
        self.scheduler.close()

    def _reset(self) -> None:
        self.services: dict[str, Service] = {}
        self.scheduler = Scheduler("probe", max_threads=64)
        self._lock = threading.RLock()
        self._listed: set[str] = set()
        self._remembered: set[str] = set()
        self._listed_until = float("-inf")

    def _current(self, service_id: str) -> Service | None:
        service = self.services.get(service_id)
        return service if service and service.roster.snapshot is self._peek(service_id) else None

    def _refreshed(self, snapshot: Snapshot) -> Service:
        name = snapshot.service_id
        if not snapshot.known:
            self.services.pop(name, None)
            raise no_instances(snapshot)
        with self._lock:
            service = self.services.get(name) or self._start(snapshot)
        service.refresh(snapshot)
        return service

    def _start(self, snapshot: Snapshot) -> Service:
        name, own = snapshot.service_id, self._settings.services.get(snapshot.service_id, {})
        shared = {field: getattr(self._settings, field) for field in BalancingSettings.__struct_fields__}
        settings = BalancingSettings(**shared | own)
        strategy = (
            self._strategies.get(name)
            or own.get("strategy")
            or self._strategies.get(None)
            or settings.strategy
        )
        if isinstance(strategy, str) and ":" in strategy:
            strategy = _load("strategy", strategy)
        filters = [_load("filters", path) for path in settings.filters]
        filters += [*self._filters.get(None, ()), *self._filters.get(name, ())]
        roster = Roster(settings, strategy, filters, self._clock)
        service = Service(name, settings, roster, self._peek, self._listeners, self._clock)
        service.refresh(snapshot)
        self.services[name] = service
        if settings.probe:
            from discovery.probing import keep_probing

            keep_probing(service, self.scheduler, lambda: self.services.get(name) is service)
        return service

    def _resolve(self, host: str) -> str:
        try:
            known = self.client.snapshot(host).known
        except RegistryUnavailableError:
            if (name := name_for(host, self.client.cached_services())) == host:
                raise
        else:
            name = host if known else self._differing_in_case(host)
        if name == host:
            self._aliases.pop(host, None)
        else:
            self._aliases[host] = name, self._clock() + ALIAS_SECONDS
        return name

    def _check_alias(self, host: str) -> None:
        try:
            self._resolve(host)
        except NoInstancesError:
            self._aliases.pop(host, None)  # it is ambiguous now, as the next call will say
        except DiscoveryError:
            pass

    def _differing_in_case(self, host: str) -> str:
        if self._clock() > self._listed_until:
            self._listed = self._remembered = self.client.cached_services()
            if not self.client.error:
                with contextlib.suppress(DiscoveryError):  # a registry may not list, or not for this token
                    self._listed = set(self.client.get_services())
            self._listed_until = self._clock() + LISTING_SECONDS
        # A registry that has just come back empty lists nobody.
        return name if (name := name_for(host, self._listed)) != host else name_for(host, self._remembered)


def _load(setting: str, path: str) -> Any:
    import pkgutil

    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigurationError(f"bad value for {setting!r}: cannot load {path}: {error}") from error
    if not callable(function):
        raise ConfigurationError(f"bad value for {setting!r}: {path} is not a function")
    return function
