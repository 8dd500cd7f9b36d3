"""The two sides of discovery: looking services up, and announcing them."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Self

from discovery.model import Registration, ServiceInstance, Snapshot, Status
from discovery.offloading import off_loop

Listener = Callable[[Snapshot], object]


class Closeable(ABC):
    """`close` can be repeated. `with` and `async with` call it."""

    @abstractmethod
    def close(self) -> None: ...

    async def aclose(self) -> None:
        await off_loop(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


class Subscription(Closeable):
    """A running subscription, which `close` ends."""


class DiscoveryClient(ABC):
    """Looks services up."""

    order: int = 0
    """Among several clients, the lowest is asked first."""

    @property
    @abstractmethod
    def description(self) -> str:
        """Which registry this is, with no secret in it."""

    @abstractmethod
    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        """The service's instances. An unreachable registry is an error, never an empty answer."""

    @abstractmethod
    def get_services(self) -> Sequence[str]:
        """The names of the services."""

    @abstractmethod
    def subscribe(self, service_id: str, listener: Listener) -> Subscription:
        """Call `listener` with the current snapshot and then with each new one. `"*"` is every service."""

    async def aget_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        return await off_loop(self.get_instances, service_id)

    async def aget_services(self) -> Sequence[str]:
        return await off_loop(self.get_services)

    async def asubscribe(self, service_id: str, listener: Listener) -> Subscription:
        """As `subscribe`, but the listener runs on this event loop and may be a coroutine function."""
        import asyncio

        loop = asyncio.get_running_loop()

        async def deliver(snapshot: Snapshot) -> None:
            if isinstance(result := listener(snapshot), Awaitable):
                await result

        def relay(snapshot: Snapshot) -> None:
            delivery = asyncio.run_coroutine_threadsafe(deliver(snapshot), loop)
            # Waiting keeps snapshots in order. A loop that has closed would never answer.
            while not loop.is_closed():
                try:
                    return delivery.result(timeout=0.5)
                except TimeoutError:
                    if delivery.done():
                        return delivery.result()
            return None

        return await off_loop(self.subscribe, service_id, relay)


class ServiceRegistry(Closeable):
    """Announces instances. Every write can be repeated."""

    @abstractmethod
    def register(self, registration: Registration) -> None:
        """Add or replace the entry, and return once the registry has acknowledged it."""

    def register_all(self, registrations: Iterable[Registration]) -> None:
        for registration in registrations:
            self.register(registration)

    @abstractmethod
    def deregister(self, registration: Registration) -> None:
        """Remove the entry, if it is there."""

    @abstractmethod
    def set_status(self, registration: Registration, status: Status) -> None:
        """Take the instance out of rotation, or put it back with `UP`."""

    @abstractmethod
    def get_status(self, registration: Registration) -> Status:
        """The status that the registry shows to callers; `UNKNOWN` if the instance is not listed."""

    async def aregister(self, registration: Registration) -> None:
        await off_loop(self.register, registration)

    async def aregister_all(self, registrations: Iterable[Registration]) -> None:
        await off_loop(self.register_all, registrations)

    async def aderegister(self, registration: Registration) -> None:
        await off_loop(self.deregister, registration)

    async def aset_status(self, registration: Registration, status: Status) -> None:
        await off_loop(self.set_status, registration, status)

    async def aget_status(self, registration: Registration) -> Status:
        return await off_loop(self.get_status, registration)
