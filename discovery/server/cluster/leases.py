"""REST leases that any node can renew.

Every node that has seen a renewal keeps a timer of its own, so renewals write nothing. When the timer of the
node that wrote the instance runs out, it offers the instance, and a node whose timer still runs claims it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from discovery.model import ServiceInstance
from discovery.server.leases import LeaseKey, Leases
from discovery.server.state import Registry

if TYPE_CHECKING:
    from .instances import Instances


class Ordering:
    """Makes a request at one node see those that other nodes have answered. This one stands for none."""

    async def before(self, keys: Sequence[LeaseKey]) -> None:
        """Learn what etcd has of these."""

    async def after(self, keys: Sequence[LeaseKey]) -> None:
        """Wait until etcd has what this node did to them."""


class SharedLeases(Leases):
    def __init__(self, registry: Registry, instances: "Instances") -> None:
        super().__init__(registry)
        self.copying = False
        """What is being published is another node's news, and is not to be written back."""
        self.ordering = Ordering()
        self._instances = instances

    async def grant(self, namespace: str, instances: Sequence[ServiceInstance], ttl: float) -> None:
        await self.ordering.before(keys := [(namespace, *instance.key) for instance in instances])
        await super().grant(namespace, instances, ttl)
        await self.ordering.after(keys)

    async def renew(self, key: LeaseKey) -> float | None:
        if not self.ttl(key):
            await self.ordering.before([key])
            self.join(key)
        return await super().renew(key)

    async def revoke(self, key: LeaseKey) -> None:
        await self.ordering.before([key])
        self.join(key)
        await super().revoke(key)
        await self.ordering.after([key])

    def join(self, key: LeaseKey) -> None:
        """Start a timer here for a lease that only other nodes have."""
        if not self.ttl(key) and (found := self._instances.lease_elsewhere(key)):
            self.copy(key, *found)

    def copy(self, key: LeaseKey, instance: ServiceInstance, ttl: float) -> None:
        if ttl != self.ttl(key):
            self._extend(key, ttl)
        self.copying = True
        try:
            self.registry.publish(self.holder, key[0], [instance])
        finally:
            self.copying = False

    def end(self, key: LeaseKey) -> None:
        """Another node revoked it."""
        self._forget(key)
        self.registry.withdraw(self.holder, key[0], [key[1:]])
