"""Makes one list of what several registries say about a service. No I/O."""

from collections.abc import Iterable, Sequence

from discovery.model import ServiceInstance, Snapshot, Status

_BARRED = (Status.OUT_OF_SERVICE, Status.PENDING, Status.REJECTED)


class Merger:
    """The same host and port is one instance, and an operator's or owner's word in any source wins."""

    def __init__(self, first_only: bool) -> None:
        self._first_only = first_only
        self._departed: set[str] = set()
        """Addresses that a working source saw leave, and that only stale ones still list."""

    def merge(
        self,
        snapshots: Sequence[Snapshot],
        trigger: Snapshot | None = None,
        governed: Sequence[Snapshot] = (),
    ) -> list[ServiceInstance]:
        """`trigger` is the change that calls for this merge. Weights and metadata in `governed` win."""
        for snapshot in (*snapshots, trigger):
            if snapshot and not snapshot.stale:
                self._departed.update(instance.address for instance in snapshot.removed)
        self._departed &= _addresses(snapshots) - _addresses(each for each in snapshots if not each.stale)

        best: dict[str, tuple[tuple[bool, ...], ServiceInstance]] = {}
        for snapshot in snapshots:
            for instance in snapshot.all_instances:
                # A failing check counts least: it may only mean that the app cannot reach that registry.
                rank = (instance.status in _BARRED, not snapshot.stale, instance.status is Status.UP)
                address = instance.address
                if address not in self._departed and (address not in best or rank > best[address][0]):
                    best[address] = rank, instance
        merged = {address: instance for address, (_, instance) in best.items()}
        for snapshot in reversed(governed):
            for instance in snapshot.all_instances:
                if (other := merged.get(instance.address, instance)) is not instance:
                    merged[instance.address] = other.replace(
                        weight=instance.weight, metadata=instance.metadata
                    )

        for snapshot in snapshots if self._first_only else ():
            own = {
                each.address: merged[each.address]
                for each in snapshot.all_instances
                if each.address in merged
            }
            if any(instance.status is Status.UP for instance in own.values()):
                merged = own
                break
        return _with_unique_ids(merged)


def _addresses(snapshots: Iterable[Snapshot]) -> set[str]:
    return {instance.address for snapshot in snapshots for instance in snapshot.all_instances}


def _with_unique_ids(by_address: dict[str, ServiceInstance]) -> list[ServiceInstance]:
    """Two registries may have given one id to different addresses."""
    by_id: dict[str, ServiceInstance] = {}
    for address, instance in by_address.items():
        if instance.instance_id in by_id:
            instance = instance.replace(instance_id=f"{instance.instance_id[:512]}@{address}")
        by_id[instance.instance_id] = instance
    return list(by_id.values())
