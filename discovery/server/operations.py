"""What clients may ask of the registry. Every door comes through here, for the same rights and limits."""

from collections import Counter
from collections.abc import Sequence

from discovery.errors import NotRegisteredError, RegistryUnavailableError, ValidationError
from discovery.model import EVERY_SERVICE, ServiceInstance
from discovery.protocol import MAX_BATCH, Key, LimitError, Persistent
from discovery.server.access import Caller, check_service
from discovery.server.leases import LeaseKey, Leases
from discovery.server.options import Limits
from discovery.server.persistent import PersistentInstances
from discovery.server.state import Holder, Registry, Service

MIN_TTL = 1
MAX_TTL = 24 * 3600


class Operations:
    """Doors check a namespace's form once, with `check_namespace`, and pass only portable instances."""

    def __init__(self, registry: Registry, persistent: PersistentInstances, limits: Limits) -> None:
        self.leases = Leases(registry)
        self.connections = 0
        self._registry, self._persistent, self._limits = registry, persistent, limits
        self._by_address: Counter[str] = Counter()

    def check_ready(self) -> None:
        if refusal := self._registry.refusal:
            raise RegistryUnavailableError(f"the server is {refusal}")

    def connect(self, address: str) -> None:
        """Count a connection, or refuse it. Each one that was counted ends with `disconnect`."""
        if self.connections >= self._limits.connections:
            raise RegistryUnavailableError(
                f"the server is at its limit of {self._limits.connections} connections"
            )
        if self._by_address[address] >= (limit := self._limits.connections_per_address):
            raise RegistryUnavailableError(
                f"{address} is at the limit of {limit} connections from one address"
            )
        self.connections += 1
        self._by_address[address] += 1

    def disconnect(self, address: str) -> None:
        self.connections -= 1
        self._by_address[address] -= 1
        if not self._by_address[address]:
            del self._by_address[address]

    # Reading

    def query(self, caller: Caller, namespace: str, service: str) -> Service:
        caller.require("read", namespace, check_service(service))
        return self._registry.service(namespace, service)

    def names(self, caller: Caller, namespace: str) -> list[str]:
        caller.require("read", namespace)
        names = self._registry.names(namespace)
        return [name for name in names if caller.may("read", None, name)] if caller.grant.services else names

    def subscribe(self, caller: Caller, holder: Holder, namespace: str, service: str) -> None:
        """Record the watch. `Registry.unwatch` or `Registry.release` ends it."""
        caller.require("read", namespace, None if service == EVERY_SERVICE else check_service(service))
        if len(holder.watching) >= self._limits.subscriptions and (namespace, service) not in holder.watching:
            raise LimitError(f"a connection has at most {self._limits.subscriptions} subscriptions")
        self._registry.watch(holder, namespace, service)

    # Instances that a connection holds

    def publish(
        self, caller: Caller, holder: Holder, namespace: str, instances: Sequence[ServiceInstance]
    ) -> None:
        self._admit(caller, holder, namespace, instances)
        self._registry.publish(holder, namespace, instances)

    def cancel(self, caller: Caller, holder: Holder, namespace: str, keys: Sequence[Key]) -> None:
        self._may_write(caller, namespace, keys)
        self._registry.withdraw(holder, namespace, keys)

    # Instances on a lease

    async def lease(
        self, caller: Caller, namespace: str, instances: Sequence[ServiceInstance], ttl: float
    ) -> None:
        self._admit(caller, self.leases.holder, namespace, instances)
        if not MIN_TTL <= ttl <= MAX_TTL:
            raise ValidationError(f"ttl must be from {MIN_TTL} to {MAX_TTL} seconds; got {ttl}")
        await self.leases.grant(namespace, instances, ttl)

    async def renew(self, caller: Caller, key: LeaseKey) -> float:
        caller.require("register", key[0], key[1])
        if (ttl := await self.leases.renew(key)) is None:
            raise NotRegisteredError(f"{key[2]!r:.300} of {key[1]!r:.300} has no lease: register it again")
        return ttl

    async def revoke(self, caller: Caller, key: LeaseKey) -> None:
        caller.require("register", key[0], key[1])
        await self.leases.revoke(key)

    # Stored instances

    async def persist(self, caller: Caller, namespace: str, batch: Sequence[Persistent]) -> None:
        self._admit(caller, self._persistent.holder, namespace, [each.instance for each in batch])
        await self._persistent.put(caller, namespace, batch)

    async def forget(self, caller: Caller, namespace: str, keys: Sequence[Key]) -> None:
        self._may_write(caller, namespace, keys)
        await self._persistent.remove(caller, namespace, keys)

    def _may_write(
        self, caller: Caller, namespace: str, batch: Sequence[Key] | Sequence[ServiceInstance]
    ) -> None:
        caller.require("register", namespace)
        if len(batch) > MAX_BATCH:
            raise LimitError(f"instances has {len(batch)} items; the limit of a batch is {MAX_BATCH}")
        if caller.grant.services:
            for name in {each[0] if isinstance(each, tuple) else each.service_id for each in batch}:
                caller.require("register", namespace, name)

    def _admit(
        self, caller: Caller, holder: Holder, namespace: str, instances: Sequence[ServiceInstance]
    ) -> None:
        self._may_write(caller, namespace, instances)
        if len(instances) > (room := self._limits.registrations - len(holder.entries)):
            held = (
                self._registry.service(namespace, name).entries.get(instance_id) in holder.entries
                for name, instance_id in {each.key for each in instances}
            )
            if sum(not each for each in held) > room:
                raise LimitError(f"a connection has at most {self._limits.registrations} registrations")
