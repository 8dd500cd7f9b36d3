"""Turns what a registry says about one service into snapshots. No I/O, no clock, no lock."""

import itertools
from collections.abc import Iterable

from discovery.model import NO_POLICY, Policy, ServiceInstance, Snapshot, Status

# Far apart, so that a service that is forgotten and followed again never seems to go on where it left off.
_first_revisions = itertools.count(1, 2**32)


class ServiceState:
    """Each method returns the new snapshot, or None if nothing changed."""

    def __init__(self, service_id: str) -> None:
        self.snapshot: Snapshot | None = None
        self.held: set[str] = set()
        """Instances that the registry has not confirmed since it was reached again."""
        self._service_id = service_id
        self._all: dict[str, ServiceInstance] = {}
        self._callable: dict[str, ServiceInstance] = {}
        self.policy = NO_POLICY
        self._doubted = False

    def replace(
        self, instances: Iterable[ServiceInstance], policy: Policy | None, stale: bool, *, hold_back: bool
    ) -> Snapshot | None:
        """With `hold_back`, callable instances that the list lacks stay until `release`."""
        listed = {instance.instance_id: instance for instance in instances}
        missing = self._all.keys() - listed.keys()
        if hold_back:
            self.held = missing & self._callable.keys()
        return self.update(listed.values(), missing - self.held, policy, stale)

    def update(
        self, instances: Iterable[ServiceInstance], gone: Iterable[str], policy: Policy | None, stale: bool
    ) -> Snapshot | None:
        if self.held:
            instances = list(instances)
            gone = self._settle_held(instances, set(gone))
        changed, removed = [], []
        for instance_id in gone:
            if instance := self._all.pop(instance_id, None):
                self._callable.pop(instance_id, None)
                removed.append(instance)
        for instance in instances:
            if self._all.get(instance_id := instance.instance_id) != instance:
                self._all[instance_id] = instance
                if instance.status is Status.UP:
                    self._callable[instance_id] = instance
                else:
                    self._callable.pop(instance_id, None)
                changed.append(instance)
        self.policy = policy or self.policy
        self._doubted = stale
        return self._publish(tuple(changed), tuple(removed))

    def release(self) -> Snapshot | None:
        """Give up on the instances that were held back."""
        return self.update((), set(self.held), None, self._doubted)

    def mark_stale(self) -> Snapshot | None:
        return self.update((), (), None, stale=True) if self.snapshot else None

    def _settle_held(self, listed: list[ServiceInstance], gone: set[str]) -> set[str]:
        """Stop holding what the registry has spoken of, and return all that is gone."""
        self.held -= gone | {instance.instance_id for instance in listed}
        # An instance that is back under a new id replaces its old self, so a drain of it wins.
        addresses = {(instance.host, instance.port) for instance in listed}
        replaced = {held for held in self.held if (self._all[held].host, self._all[held].port) in addresses}
        self.held -= replaced
        return gone | replaced

    def _publish(
        self, changed: tuple[ServiceInstance, ...], removed: tuple[ServiceInstance, ...]
    ) -> Snapshot | None:
        last, stale = self.snapshot, self._doubted or bool(self.held)
        if last and not changed and not removed and (last.stale, last.policy) == (stale, self.policy):
            return None
        instances = tuple(self._callable.values())
        self.snapshot = Snapshot(
            service_id=self._service_id,
            instances=instances,
            all_instances=instances if len(instances) == len(self._all) else tuple(self._all.values()),
            stale=stale,
            policy=self.policy,
            revision=last.revision + 1 if last else next(_first_revisions),
            changed=changed,
            removed=removed,
        )
        return self.snapshot
