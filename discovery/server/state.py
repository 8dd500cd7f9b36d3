"""The registry itself: instances, who holds and who watches them, and governance. No I/O and no clock."""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from discovery.model import ServiceInstance, Status
from discovery.server.events import (
    Bus,
    Held,
    InstancesChanged,
    ListingChanged,
    PolicyChanged,
    Releasing,
    StaleChanged,
    Touched,
)
from discovery.server.rules import NO_OVERRIDE, NO_RULES, Override, ServiceRules, govern

ServiceKey = tuple[str, str]
"""A namespace and a service's name."""

_encode = msgspec.json.Encoder().encode
decode_instance = msgspec.json.Decoder(ServiceInstance).decode


def encode_instance(instance: ServiceInstance | dict[str, object]) -> bytes:
    """A copy, since the encoder's own result keeps its spare room."""
    return memoryview(_encode(instance)).tobytes()


def json_list(items: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(items)


class Holder:
    """Whatever keeps instances alive or watches them: a connection, the leases, a mirror, a peer node."""

    __slots__ = ("address", "entries", "kind", "name", "watching")

    def __init__(self, kind: str, name: str = "", address: str = "") -> None:
        self.kind, self.name, self.address = kind, name, address
        self.entries: set[Entry] = set()
        self.watching: set[ServiceKey] = set()


class Entry(msgspec.Struct, eq=False, gc=False):
    """One instance, kept encoded: that is smaller, and what is sent."""

    service: "Service"
    instance_id: str
    holder: Holder
    record: bytes
    """As `holder` wrote it."""
    shown: bytes
    """With governance applied."""
    status: Status
    """That of `shown`."""
    claims: dict[Holder, bytes] | None = None
    """Each holder's record, oldest holder first, while there are several."""
    _in_full: bytes | None = None

    @property
    def instance(self) -> ServiceInstance:
        """As callers see it."""
        return decode_instance(self.shown)

    @property
    def in_full(self) -> bytes:
        """`shown` with its defaults and `uri`. Only a service that is read over REST pays for keeping it."""
        if self._in_full is None:
            self._in_full = encode_instance(self.instance.to_dict())
        return self._in_full

    def record_of(self, holder: Holder) -> bytes | None:
        if self not in holder.entries:
            return None
        return self.claims[holder] if self.claims else self.record


class Service:
    """It exists while it has instances or governance."""

    __slots__ = (
        "_lists",
        "_statuses",
        "entries",
        "key",
        "name",
        "namespace",
        "overrides",
        "revision",
        "rules",
    )

    def __init__(self, namespace: str, name: str) -> None:
        self.key = self.namespace, self.name = namespace, name
        self.entries: dict[str, Entry] = {}
        self.overrides: dict[str, Override] = {}
        self.rules = NO_RULES
        self.revision = 0
        self.forget_views()

    def forget_views(self) -> None:
        self._lists: dict[bool | None, bytes] = {}
        self._statuses: dict[Status, int] | None = None

    @property
    def statuses(self) -> dict[Status, int]:
        """How many instances have each status."""
        if self._statuses is None:
            self._statuses = dict(Counter(entry.status for entry in self.entries.values()))
        return self._statuses

    def encoded(self) -> bytes:
        """The JSON list of its instances of every status, as they are kept."""
        if None not in self._lists:
            self._lists[None] = json_list([each.shown for each in self.entries.values()])
        return self._lists[None]

    def encoded_in_full(self, *, everything: bool) -> bytes:
        """The JSON list with every field: of every status, or those that may be called."""
        if everything not in self._lists:
            entries = self.entries.values()
            self._lists[everything] = json_list(
                [e.in_full for e in entries if everything or e.status is Status.UP]
            )
        return self._lists[everything]


class Registry:
    """It trusts its callers: front doors go through `Operations`, which checks rights and limits."""

    def __init__(self, *, review: bool = False, revision: int = 0) -> None:
        self.bus = Bus()
        self.review = review
        self.services: dict[ServiceKey, Service] = {}
        self.watchers: dict[ServiceKey, set[Holder]] = {}
        self.revision = revision
        """Grows with every change."""
        self.stale = False
        """This node may be missing changes. Pushes and lookups say so."""
        self.starting = True
        """It has yet to load everything, and front doors turn clients away."""
        self.stopping = False
        """Connections are being closed by the server, so their instances have not left."""

    @property
    def refusal(self) -> str | None:
        """Why clients are turned away, if they are."""
        return "stopping" if self.stopping else "starting" if self.starting else None

    def service(self, namespace: str, name: str) -> Service:
        """An unknown service reads as an empty one."""
        return self.services.get((namespace, name)) or Service(namespace, name)

    def names(self, namespace: str) -> list[str]:
        """The services that have instances."""
        return [name for (space, name), each in self.services.items() if space == namespace and each.entries]

    # Holding

    def publish(self, holder: Holder, namespace: str, instances: Iterable[ServiceInstance]) -> None:
        """Create or replace the holder's records. Of an id's holders, the latest to come is shown."""
        changes: dict[Service, list[str]] = {}
        written, listed = [], []
        for instance in instances:
            service = self.services.get((namespace, instance.service_id)) or self._keep(
                namespace, instance.service_id
            )
            instance_id, record = instance.instance_id, encode_instance(instance)
            if (entry := service.entries.get(instance_id)) is None:
                if not service.entries:
                    listed.append(service)
                entry = Entry(service, instance_id, holder, record, record, instance.status)
                service.entries[instance_id] = entry
                if self.review or instance_id in service.overrides:
                    self._show(entry)
                changed = True
            elif entry.record_of(holder) == record:
                changed = False
            else:
                if entry.claims or entry.holder is not holder:
                    entry.claims = (entry.claims or {entry.holder: entry.record}) | {holder: record}
                entry.record = record
                changed = self._show(entry)
            holder.entries.add(entry)
            written.append(entry)
            if changed:
                changes.setdefault(service, []).append(instance_id)
        self.bus.emit(Held(holder, written))
        self._announce(changes, listed)

    def withdraw(
        self, holder: Holder, namespace: str, keys: Iterable[tuple[str, str]], *, explicit: bool = True
    ) -> None:
        """Give up these instances, each named by service and id. Other holders keep theirs."""
        entries = (self.service(namespace, name).entries.get(instance_id) for name, instance_id in keys)
        self.drop(holder, filter(None, entries), explicit=explicit)

    def replace(
        self, holder: Holder, namespace: str, name: str, instances: Sequence[ServiceInstance]
    ) -> None:
        """Make these all that the holder has of one service."""
        self.publish(holder, namespace, instances)
        entries = self.service(namespace, name).entries
        self.drop(holder, [entries[key] for key in entries.keys() - {each.instance_id for each in instances}])

    def release(self, holder: Holder) -> None:
        """The holder is gone, with its instances and its watches."""
        for key in list(holder.watching):
            self.unwatch(holder, *key)
        if not self.stopping:
            self.drop(holder, holder.entries, explicit=False)

    def drop(self, holder: Holder, entries: Iterable[Entry], *, explicit: bool = True) -> None:
        if not (held := list(holder.entries.intersection(entries))):
            return
        self.bus.emit(Releasing(holder, held, explicit))
        changes: dict[Service, list[str]] = {}
        unlisted = []
        for entry in held:
            holder.entries.remove(entry)
            service = entry.service
            if entry.claims:
                del entry.claims[holder]
                changed = self._show(entry)
                if len(entry.claims) == 1:
                    entry.claims = None
                if not changed:
                    continue
            else:
                del service.entries[entry.instance_id]
                if not service.entries:
                    unlisted.append(service)
                    self._tidy(service)
            changes.setdefault(service, []).append(entry.instance_id)
        self._announce(changes, unlisted)

    # Watching. Each door does its own pushing; this is who consumes what.

    def watch(self, holder: Holder, namespace: str, name: str) -> None:
        if (key := (namespace, name)) not in holder.watching:
            holder.watching.add(key)
            self.watchers.setdefault(key, set()).add(holder)
            self.touch()

    def unwatch(self, holder: Holder, namespace: str, name: str) -> None:
        if (key := (namespace, name)) in holder.watching:
            holder.watching.remove(key)
            self.watchers[key].remove(holder)
            if not self.watchers[key]:
                del self.watchers[key]
            self.touch()

    # Governance, as the store reports it

    def set_override(self, namespace: str, name: str, instance_id: str, override: Override | None) -> None:
        service = self._keep(namespace, name)
        if override:
            service.overrides[instance_id] = override
        else:
            service.overrides.pop(instance_id, None)
        if (entry := service.entries.get(instance_id)) and self._show(entry):
            self._changed(service, [instance_id])
        self._tidy(service)
        self.touch()

    def set_rules(self, namespace: str, name: str, rules: ServiceRules | None) -> None:
        service = self._keep(namespace, name)
        before, service.rules = service.rules, rules or NO_RULES
        if before.approved != service.rules.approved:
            self._changed(service, [key for key, entry in service.entries.items() if self._show(entry)])
        if before.policy != service.rules.policy:
            self.revision = service.revision = self.revision + 1
            self.bus.emit(PolicyChanged(service))
        self._tidy(service)
        self.touch()

    def set_stale(self, stale: bool) -> None:
        if stale != self.stale:
            self.stale = stale
            self.bus.emit(StaleChanged(stale))
            self.touch()

    def touch(self) -> None:
        """Tell the console that something is different."""
        self.revision += 1
        self.bus.emit(Touched())

    def _keep(self, namespace: str, name: str) -> Service:
        service = self.service(namespace, name)
        return self.services.setdefault(service.key, service)

    def _tidy(self, service: Service) -> None:
        if not service.entries and not service.overrides and service.rules is NO_RULES:
            del self.services[service.key]

    def _show(self, entry: Entry) -> bool:
        """Choose among the entry's records and apply governance. Returns whether callers see a change."""
        service, before = entry.service, entry.shown
        override = service.overrides.get(entry.instance_id, NO_OVERRIDE)
        needs_approval = self.review and not service.rules.approved
        claims = entry.claims or {entry.holder: entry.record}
        for entry.holder, entry.record in reversed(claims.items()):
            instance = decode_instance(entry.record)
            if override is not NO_OVERRIDE or needs_approval:
                instance = govern(instance, override, needs_approval=needs_approval)
            if instance.status is not Status.PENDING:  # a newcomer cannot push out one that was approved
                break
        shown = encode_instance(instance)
        entry.shown, entry.status = entry.record if shown == entry.record else shown, instance.status
        entry._in_full = None
        return shown != before

    def _announce(self, changes: dict[Service, list[str]], flipped: list[Service]) -> None:
        for service, ids in changes.items():
            self._changed(service, ids)
        for service in flipped:
            self.bus.emit(ListingChanged(service))

    def _changed(self, service: Service, ids: list[str]) -> None:
        self.revision = service.revision = self.revision + 1
        service.forget_views()
        self.bus.emit(InstancesChanged(service, ids))
