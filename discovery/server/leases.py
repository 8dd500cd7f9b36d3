"""Instances that stay for as long as someone renews them."""

from collections.abc import Sequence

from discovery.model import ServiceInstance
from discovery.server.state import Holder, Registry

TICK_SECONDS = 0.25

LeaseKey = tuple[str, str, str]
"""A namespace, a service and an instance id: each instance has a lease of its own."""


class Leases:
    """One server's leases. A cluster puts a subclass in `Operations.leases`."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.holder = Holder("lease")
        # Time is counted in ticks, so that a pause of the server ends no lease.
        self._now = 0
        self._leases: dict[LeaseKey, tuple[float, int]] = {}
        self._due: dict[int, set[LeaseKey]] = {}

    async def grant(self, namespace: str, instances: Sequence[ServiceInstance], ttl: float) -> None:
        for instance in instances:
            self._extend((namespace, *instance.key), ttl)
        self.registry.publish(self.holder, namespace, instances)

    def ttl(self, key: LeaseKey) -> float | None:
        return self._leases[key][0] if key in self._leases else None

    async def renew(self, key: LeaseKey) -> float | None:
        """The lease's length, or None if it has ended."""
        if ttl := self.ttl(key):
            self._extend(key, ttl)
        return ttl

    async def revoke(self, key: LeaseKey) -> None:
        self._forget(key)
        self.registry.withdraw(self.holder, key[0], [key[1:]])

    async def tick(self) -> None:
        self._now += 1
        for key in self._due.pop(self._now, ()):
            del self._leases[key]
            self.registry.withdraw(self.holder, key[0], [key[1:]], explicit=False)

    def _extend(self, key: LeaseKey, ttl: float) -> None:
        self._forget(key)
        due = self._now + int(ttl / TICK_SECONDS) + 2
        self._leases[key] = ttl, due
        self._due.setdefault(due, set()).add(key)

    def _forget(self, key: LeaseKey) -> None:
        if lease := self._leases.pop(key, None):
            self._due[lease[1]].remove(key)
            if not self._due[lease[1]]:
                del self._due[lease[1]]
