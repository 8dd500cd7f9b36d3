"""What a registry must provide. A backend only translates: timers, retries and caching are the core's."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Protocol, Self, TypeVar

from discovery.errors import ConfigurationError, DiscoveryError, UnsupportedError
from discovery.interfaces import DiscoveryClient, Listener, ServiceRegistry, Subscription
from discovery.model import DEFAULT_NAMESPACE, Policy, Registration, ServiceInstance, Status
from discovery.settings import Settings
from discovery.url import RegistryUrl

logger = logging.getLogger("discovery")

ENTRY_POINT_GROUP = "discovery.backends"

T_contra = TypeVar("T_contra", contravariant=True)
Cancel = Callable[[], None]


class Sink(Protocol[T_contra]):
    """Where a watch reports, in order, from any thread. No call waits or raises.

    `stale` says that the registry itself doubts its answer. A `policy` of None leaves it as it was.
    """

    def replace(
        self, items: Iterable[T_contra], *, policy: Policy | None = None, stale: bool = False
    ) -> None:
        """The whole list. A watch starts with one."""

    def update(
        self,
        changed: Iterable[T_contra],
        removed: Iterable[str],
        *,
        policy: Policy | None = None,
        stale: bool = False,
    ) -> None:
        """What is new or different, and the ids (or service names) that left."""

    def fail(self, error: DiscoveryError) -> None:
        """The watch is over: the link broke, or the registry may have lost its data.

        The core cancels it, starts another, and holds back instances that the next list lacks.
        """


class Backend(DiscoveryClient, ServiceRegistry):
    """One registry, over one connection that opens on first use and again after it breaks.

    Methods are called from several threads, end within `settings.timeout`, and raise only `DiscoveryError`s.
    Lookups report instances of every status. `close` is quick, ends calls in flight and leaves no thread.
    """

    writable: bool = True
    has_namespaces: ClassVar[bool] = True
    remote: ClassVar[bool] = True
    """The list lives elsewhere and can be lost: keep it on disk, and distrust it after an outage."""
    governs: ClassVar[bool] = False
    """Its operators can override weights and metadata, so among several registries its record counts."""
    default_drain: float = 2.0
    """Seconds until every caller has learnt of a deregistration."""
    default_hold_back: float = 15.0
    """Seconds until every provider is listed again after the registry has lost its data."""
    poll_interval: float = 2.0
    """Seconds between reads when there is no watch."""

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        """Check the URL. Start no thread and open no socket."""
        if url.namespace != DEFAULT_NAMESPACE and not self.has_namespaces:
            raise ConfigurationError(f"{url} cannot keep the namespace {url.namespace!r} apart from others")
        self.url = url
        self.order = url.order
        self.settings = settings
        self.on_reset: Callable[[], None] = lambda: None
        """Call this when the registry may have lost this process's entries: the core writes them again."""

    @property
    def description(self) -> str:
        return str(self.url)

    # Reading

    def watch(self, service_id: str, sink: Sink[ServiceInstance]) -> Cancel | None:
        """Report the service's list and then its changes, or return None to be polled.

        The service need not exist, and may have several watches. Cancelling never waits or raises.
        """
        return None

    def watch_services(self, sink: Sink[str]) -> Cancel | None:
        """As `watch`, for the names of the services."""
        return None

    def subscribe(self, service_id: str, listener: Listener) -> Subscription:
        from discovery.cache import CachedClient

        client = CachedClient(self)
        try:
            client.subscribe(service_id, listener)
        except DiscoveryError:
            client.close()
            raise
        return client  # closing it ends its one subscription

    # Writing

    def check(self, registration: Registration) -> None:
        """Raise `ValidationError`, naming the field, if this registry cannot store it. No I/O."""

    @abstractmethod
    def register(self, registration: Registration) -> None:
        """Create or replace the entry, status included, and leave an operator's drain as it is."""

    def deregister_all(self, registrations: Sequence[Registration]) -> None:
        for registration in registrations:
            self.deregister(registration)

    def renew(self, registrations: Sequence[Registration]) -> Iterable[Registration]:
        """Called about every two seconds. Keep the entries alive, and return those that are gone."""
        return ()

    def set_status(self, registration: Registration, status: Status) -> None:
        self.register(registration.replace(status=status))

    def get_status(self, registration: Registration) -> Status:
        for instance in self.get_instances(registration.service_id):
            if instance.instance_id == registration.instance_id:
                return instance.status
        return Status.UNKNOWN

    def set_drained(self, service_id: str, instance_id: str, drained: bool) -> None:
        """An operator's drain of anyone's instance. It reads as `OUT_OF_SERVICE`, and outlives the entry.

        It raises `NotRegisteredError` for an instance that is not listed, unless this ends its stored drain.
        """
        raise UnsupportedError(f"{self.description} cannot store a drain")

    # Forking

    def abandon(self) -> None:
        """In a forked child: close the inherited sockets. Send nothing, shut nothing down, take no lock."""

    def forked(self) -> Self:
        """The backend that a forked child uses in place of this one."""
        self.abandon()
        return type(self)(self.url, self.settings)


class ReadOnlyBackend(Backend):
    """A source of instances that something else maintains. Apps run on it, and announce nothing."""

    writable = False

    def register(self, registration: Registration) -> None:
        raise UnsupportedError(f"{self.description} is read-only")

    deregister = register


def load_backend(url: RegistryUrl, settings: Settings) -> Backend:
    from importlib.metadata import entry_points

    known = entry_points(group=ENTRY_POINT_GROUP)
    if url.scheme not in known.names:
        schemes = ", ".join(sorted(known.names))
        raise ConfigurationError(f"url {url} has the unknown scheme {url.scheme!r}; use one of {schemes}")
    entry = known[url.scheme]
    try:
        backend_class: type[Backend] = entry.load()
    except ModuleNotFoundError as error:
        package = entry.dist.name if entry.dist else "discovery-commons"
        raise ConfigurationError(
            f"{url.scheme}:// needs the module {error.name!r}: install the extra {package}[{url.scheme}]"
        ) from error
    return backend_class(url, settings)


_skipped: set[tuple[str, str]] = set()


def skip_record(where: str, problem: object) -> None:
    """Log a malformed record once, however often it is read."""
    if (seen := (where, str(problem))) not in _skipped:
        if len(_skipped) > 1000:
            _skipped.clear()
        _skipped.add(seen)
        logger.warning("skipped the malformed record %r: %s", *seen)
