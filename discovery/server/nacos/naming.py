"""The registry as Nacos clients see it and write to it."""

import asyncio
import functools
import time
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from discovery.errors import ValidationError
from discovery.model import DEFAULT_NAMESPACE, Registration, Status
from discovery.nacos import messages as m
from discovery.nacos.records import check_name, from_nacos, join_name, split_name, to_nacos
from discovery.protocol import Check, LimitError, Persistent
from discovery.server.access import Caller, check_namespace
from discovery.server.events import InstancesChanged
from discovery.server.state import Entry, Service, ServiceKey

from .connection import Connection

if TYPE_CHECKING:
    from discovery.server.app import Server

SETTLE_SECONDS = 15.0
"""After a start, how long the owners of instances get to register again."""
MAX_CLUSTER_FILTERS = 64


def namespace_of(text: str | None) -> str:
    return check_namespace(text or DEFAULT_NAMESPACE)


def service_key(namespace: str | None, group: str | None, name: str | None) -> ServiceKey:
    group, name = group or m.DEFAULT_GROUP, name or ""
    if check_name(f"{group}@@{name}") != (group, name):
        raise ValidationError(f"groupName must not hold @@; got {group!r:.80}")
    return namespace_of(namespace), join_name(group, name)


def registration(key: ServiceKey, instance: m.Instance) -> Registration:
    """Under the same checks as through any other door."""
    return Registration(**asdict(from_nacos(key[1], instance)))


def nacos_instance(entry: Entry, *, every_status: bool = False) -> m.Instance:
    instance = entry.instance
    plain = instance if every_status else replace(instance, status=Status.UP)
    record = to_nacos(plain, ephemeral=entry.holder.kind != "persistent")
    if not every_status:
        record.healthy = instance.status in (Status.UP, Status.OUT_OF_SERVICE)
        record.enabled = instance.status in _LISTED
    record.service_name = "@@".join(split_name(instance.service_id))
    record.instance_id = f"{record.ip}#{record.port}#{record.cluster_name}#{record.service_name}"
    return record


# Nacos lists unhealthy instances, and withholds disabled ones: Dubbo looks at nothing else.
_LISTED = (Status.UP, Status.DOWN)


class _Host(NamedTuple):
    cluster: str | None
    healthy: bool
    encoded: msgspec.Raw


class _View:
    """One service's instances in Nacos' form, each encoded once, and who subscribes to them."""

    def __init__(self) -> None:
        self.subscribers: dict[Connection, set[str]] = {}
        """Each with the `clusters` that it asked for."""
        self._hosts: dict[bool, dict[str, _Host]] = {}
        self._outdated: dict[bool, set[str]] = {}
        self._stamp, self._stamped = 0, -1

    def outdate(self, ids: list[str]) -> None:
        for outdated in self._outdated.values():
            outdated.update(ids)
            if len(outdated) > 1000 and not self.subscribers:  # nobody may ever ask again
                self._hosts, self._outdated = {}, {}

    def hosts(self, service: Service, every_status: bool) -> dict[str, _Host]:
        hosts = self._hosts.setdefault(every_status, {})
        for instance_id in self._outdated.get(every_status, service.entries):
            entry = service.entries.get(instance_id)
            if entry and (every_status or entry.status in _LISTED):
                record = nacos_instance(entry, every_status=every_status)
                encoded = msgspec.Raw(msgspec.json.encode(record))
                hosts[instance_id] = _Host(record.cluster_name, entry.status is Status.UP, encoded)
            else:
                hosts.pop(instance_id, None)
        self._outdated[every_status] = set()
        return hosts

    def stamp(self, service: Service) -> int:
        """Clients ignore a list whose time is not later than that of the one before, from any server."""
        self._stamp = max(time.time_ns() // 1_000_000, self._stamp + (service.revision != self._stamped))
        self._stamped = service.revision
        return self._stamp


class Naming:
    def __init__(self, server: "Server") -> None:
        self._registry, self._operations = server.registry, server.operations
        self._views: dict[ServiceKey, _View] = {}
        self._settling: set[ServiceKey] | None = set()
        server.registry.bus.on(InstancesChanged, self._on_change)

    def start(self) -> None:
        asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._settle)

    # Reading

    def query(
        self,
        caller: Caller,
        key: ServiceKey,
        clusters: str,
        *,
        healthy_only: bool,
        every_status: bool = False,
    ) -> m.ServiceInfo:
        self._operations.query(caller, *key)
        return self._info(key, clusters, every_status, healthy_only)

    def names(self, caller: Caller, request: m.ServiceListRequest) -> tuple[int, list[str]]:
        """How many services the group has, and one page of them."""
        group = request.group_name or m.DEFAULT_GROUP
        prefix = join_name(group, "")
        names = self._operations.names(caller, namespace_of(request.namespace))
        found = sorted(name[len(prefix) :] for name in names if name.startswith(prefix))
        found = [name for name in found if "@@" not in name]
        start = max(0, (request.page_no - 1) * request.page_size)
        return len(found), found[start : start + max(0, request.page_size)]

    def _info(
        self, key: ServiceKey, clusters: str, every_status: bool, healthy_only: bool = False
    ) -> m.ServiceInfo:
        service = self._registry.service(*key)
        view = self._views.get(key) or _View()
        if service.entries:
            self._views[key] = view
        wanted = set(filter(None, clusters.split(",")))
        hosts = [
            host.encoded
            for host in view.hosts(service, every_status).values()
            if (not wanted or host.cluster in wanted) and (host.healthy or not healthy_only)
        ]
        group, name = split_name(key[1])
        return m.ServiceInfo(
            name=name, group_name=group, clusters=clusters, hosts=hosts, last_ref_time=view.stamp(service)
        )

    # Subscriptions

    def subscribe(
        self, caller: Caller, connection: Connection, key: ServiceKey, clusters: str
    ) -> m.ServiceInfo:
        self._operations.subscribe(caller, connection.holder, *key)
        filters = self._views.setdefault(key, _View()).subscribers.setdefault(connection, set())
        if len(filters) >= MAX_CLUSTER_FILTERS and clusters not in filters:
            raise LimitError(f"a connection has at most {MAX_CLUSTER_FILTERS} subscriptions to one service")
        filters.add(clusters)
        # After a reconnect the Java client ignores this answer and takes the push that follows. It would
        # drop a live service for an empty list, so just after a start that push waits.
        if self._settling is not None and not self._registry.service(*key).entries:
            self._settling.add(key)
        elif not connection.every_status:
            self._push(connection, key, clusters)
        return self._info(key, clusters, connection.every_status)

    def unsubscribe(self, connection: Connection, key: ServiceKey, clusters: str | None = None) -> None:
        """`clusters` of None ends all of the connection's subscriptions to the service."""
        if (view := self._views.get(key)) and connection in view.subscribers:
            if clusters is not None and (rest := view.subscribers[connection] - {clusters}):
                view.subscribers[connection] = rest
                return
            del view.subscribers[connection]
            self._registry.unwatch(connection.holder, *key)
            self._tidy(key)

    def release(self, connection: Connection) -> None:
        for key in list(connection.holder.watching):
            self.unsubscribe(connection, key)
        self._registry.release(connection.holder)

    def _on_change(self, event: InstancesChanged) -> None:
        if view := self._views.get(key := event.service.key):
            view.outdate(list(event.ids))
            self._push_to_all(key)
            self._tidy(key)

    def _settle(self) -> None:
        keys, self._settling = self._settling or set(), None
        for key in keys & self._views.keys():
            self._push_to_all(key)

    def _push_to_all(self, key: ServiceKey) -> None:
        for connection, filters in self._views[key].subscribers.items():
            for clusters in filters:
                self._push(connection, key, clusters)

    def _push(self, connection: Connection, key: ServiceKey, clusters: str) -> None:
        connection.push(
            (key, clusters), functools.partial(self._notice, key, clusters, connection.every_status)
        )

    def _notice(self, key: ServiceKey, clusters: str, every_status: bool) -> m.Request:
        return m.NotifySubscriberRequest(service_info=self._info(key, clusters, every_status))

    def _tidy(self, key: ServiceKey) -> None:
        if not self._views[key].subscribers and not self._registry.service(*key).entries:
            del self._views[key]

    # Writing

    def fill_slot(
        self, caller: Caller, connection: Connection, key: ServiceKey, instances: list[m.Instance]
    ) -> None:
        caller.require("register", *key)
        records = [registration(key, each) for each in instances]
        self._operations.publish(caller, connection.holder, key[0], records)
        ids = {each.instance_id for each in records}
        left = connection.slots.pop(key, ids) - ids
        if ids:
            connection.slots[key] = ids
        self._registry.withdraw(connection.holder, key[0], [(key[1], each) for each in left])

    async def persist(self, caller: Caller, key: ServiceKey, instance: m.Instance) -> None:
        """As in Nacos, its port is checked."""
        await self._operations.persist(caller, key[0], [Persistent(registration(key, instance), Check())])

    async def forget(self, caller: Caller, key: ServiceKey, instance: m.Instance) -> None:
        await self._operations.forget(caller, key[0], [(key[1], self.id_of(key, instance))])

    def id_of(self, key: ServiceKey, instance: m.Instance) -> str:
        """Nacos names an instance by its address, whatever id it has here."""
        named = from_nacos(key[1], instance)
        entries = self._registry.service(*key).entries
        if named.instance_id in entries:
            return named.instance_id
        port = b'"port":%d,' % named.port  # to decode only the likely ones
        likely = (each.instance for each in entries.values() if port in each.shown)
        return next((each for each in likely if each.address == named.address), named).instance_id
