"""The REST routes that show the fleet, for the console: summaries, pages and searches."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from discovery.balancing.settings import STRATEGIES
from discovery.model import EVERY_SERVICE, Policy, ServiceInstance, Status
from discovery.protocol import Check
from discovery.server.doors.polls import Poll
from discovery.server.doors.routes import SERVICE, Call, Routes
from discovery.server.history import Record
from discovery.server.rules import Override
from discovery.server.state import Entry, Holder, Service

VERSION = version("discovery-commons")

routes = Routes()

T = TypeVar("T")
U = TypeVar("U")


class Page(msgspec.Struct, Generic[T]):
    total: int
    items: list[T]


class Paging(msgspec.Struct):
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0
    limit: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 100
    q: str = ""

    def matches(self, *texts: str) -> bool:
        return not self.q or self.q.lower() in " ".join(texts).lower()

    def page(self, found: Sequence[T], show: Callable[[T], U]) -> Page[U]:
        return Page(len(found), [show(each) for each in found[self.offset : self.offset + self.limit]])


class ServicePaging(Paging):
    service: str | None = None


class InstancePaging(ServicePaging):
    status: Status | None = None


class ServiceView(msgspec.Struct):
    name: str
    instances: int
    statuses: dict[Status, int]
    consumers: int
    policy: Policy
    approved: bool
    sources: list[str]


class InstanceView(ServiceInstance, frozen=True, kw_only=True):
    holder: str
    holder_name: str
    check: Check | None
    override: Override | None


class OverrideView(msgspec.Struct):
    instance_id: str
    present: bool
    override: Override


class Consumer(msgspec.Struct):
    name: str
    address: str
    kind: str


class Edge(msgspec.Struct):
    consumer: str
    service: str
    connections: int


class Revision(msgspec.Struct):
    revision: int


@routes.add("GET", "/v1/summary")
async def summary(call: Call) -> dict[str, Any]:
    """The server, the caller, and the namespace in figures."""
    server, caller, registry = call.server, call.caller, call.server.registry
    # It needs no right to the namespace: a limited token learns here which ones it has.
    services = _services(call) if caller.may("read", call.namespace) else []
    statuses: Counter[Status] = Counter()
    for service in services:
        statuses.update(service.statuses)
    namespaces = {key[0] for key in registry.services if caller.may("read", *key)}
    return {
        "version": VERSION,
        "revision": registry.revision,
        "review": registry.review,
        "stale": registry.stale,
        "tokens_required": server.tokens.required,
        "caller": caller.grant,
        "namespaces": sorted(namespaces.union(*(part(caller) for part in server.namespaces))),
        "services": sum(bool(service.entries) for service in services),
        "instances": statuses.total(),
        "statuses": statuses,
        "connections": server.operations.connections,
        "strategies": list(STRATEGIES),
        "mirrors": [],
        **{name: part() for name, part in server.summary.items()},
    }


@routes.add("GET", "/v1/changes")
async def changes(call: Call, query: Poll) -> Revision:
    """With `index`, waits until anything has changed."""
    if query.index == call.server.registry.revision:
        await call.server.polls.wait(None, query.wait)
    return Revision(call.server.registry.revision)


@routes.add("GET", "/v1/catalog")
async def catalog(call: Call, query: Paging) -> Page[ServiceView]:
    """Services that have instances, governance or consumers."""
    registry = call.server.registry
    names = {service.name for service in _services(call)} | {name for name, _ in _watched(call)}
    found = sorted(filter(query.matches, names))
    return query.page(found, lambda name: _service_view(call, registry.service(call.namespace, name)))


@routes.add("GET", SERVICE)
async def service(call: Call) -> ServiceView:
    """One service in figures, with its governance."""
    return _service_view(call, _named(call, call.name))


@routes.add("GET", "/v1/instances", answer=Page[InstanceView])
async def instances(call: Call, query: InstancePaging) -> Page[dict[str, Any]]:
    """Instances of every status, by service and id."""
    services = [_named(call, query.service)] if query.service else _services(call)
    matches = _search(query.q.lower())
    total, shown = 0, list[Entry]()
    for each in sorted(services, key=lambda service: service.name):
        if query.status and query.status not in each.statuses:
            continue
        found = [
            entry
            for entry in each.entries.values()
            if query.status in (None, entry.status) and (not query.q or matches(entry))
        ]
        if (start := query.offset - total) < len(found) and len(shown) < query.limit:
            found.sort(key=lambda entry: entry.instance_id)
            shown += found[max(0, start) :][: query.limit - len(shown)]
        total += len(found)
    return Page(total, [_instance_view(call, entry) for entry in shown])


@routes.add("GET", SERVICE + "/overrides")
async def overrides(call: Call, query: Paging) -> Page[OverrideView]:
    """The decisions about the service's instances, absent ones included."""
    service = _named(call, call.name)
    found = sorted(filter(query.matches, service.overrides))
    return query.page(found, lambda key: OverrideView(key, key in service.entries, service.overrides[key]))


@routes.add("GET", SERVICE + "/consumers")
async def consumers(call: Call, query: Paging) -> Page[Consumer]:
    """The connections that subscribe to the service."""
    holders = call.server.registry.watchers.get(_named(call, call.name).key, ())
    rows = [(_consumer_name(holder), holder.address, holder.kind) for holder in holders]
    return query.page(sorted(row for row in rows if query.matches(*row)), lambda row: Consumer(*row))


@routes.add("GET", "/v1/graph")
async def graph(call: Call) -> list[Edge]:
    """Who subscribes to what. A client that follows every service is a tool, and is left out."""
    call.caller.require("read", call.namespace)
    edges = Counter(
        (_consumer_name(holder), name)
        for name, holders in _watched(call)
        for holder in holders
        if (call.namespace, EVERY_SERVICE) not in holder.watching
    )
    return [Edge(*edge, count) for edge, count in sorted(edges.items())]


@routes.add("GET", "/v1/history")
async def history(call: Call, query: ServicePaging) -> Page[Record]:
    """Who changed what, newest first. Changes to the whole server are shown to its admins."""
    caller = call.caller
    caller.require("read", call.namespace)
    is_root = caller.may("admin") and caller.grant.unlimited
    found = [
        each
        for each in call.server.history.newest_first()
        if (
            each.namespace == call.namespace and caller.may("read", None, each.service)
            if each.namespace
            else is_root
        )
        and query.service in (None, each.service)
        and query.matches(each.who, each.action, each.service, each.instance_id, each.detail)
    ]
    return query.page(found, lambda record: record)


def _search(text: str) -> Callable[[Entry], bool]:
    """Looks at what the console shows: the names, `host:port` and each `key=value`."""
    # A look at the record as it is kept rules most out, with no decoding. It also holds the fields' names.
    hint = msgspec.json.encode(max(re.split(r"[=:\[\]]", text), key=len))[1:-1].decode()

    def matches(entry: Entry) -> bool:
        if text in entry.instance_id.lower() or text in entry.service.name.lower():
            return True
        if hint not in entry.shown.decode().lower():
            return False
        instance = entry.instance
        texts = (instance.address, *map("=".join, instance.metadata.items()))
        return text in "\n".join(texts).lower()

    return matches


def _named(call: Call, name: str) -> Service:
    return call.server.operations.query(call.caller, call.namespace, name)


def _services(call: Call) -> list[Service]:
    call.caller.require("read", call.namespace)
    services = call.server.registry.services.values()
    return [
        each for each in services if each.namespace == call.namespace and call.caller.may("read", *each.key)
    ]


def _watched(call: Call) -> list[tuple[str, set[Holder]]]:
    return [
        (name, holders)
        for (namespace, name), holders in call.server.registry.watchers.items()
        if namespace == call.namespace and name != EVERY_SERVICE and call.caller.may("read", namespace, name)
    ]


def _consumer_name(holder: Holder) -> str:
    """A client that gave no name goes by a service that it provides."""
    return holder.name or next((entry.service.name for entry in holder.entries), "")


def _service_view(call: Call, service: Service) -> ServiceView:
    holders = {entry.holder for entry in service.entries.values()} if call.server.options.mirror else ()
    return ServiceView(
        service.name,
        len(service.entries),
        service.statuses,
        len(call.server.registry.watchers.get(service.key, ())),
        service.rules.policy,
        service.rules.approved,
        sorted({holder.name for holder in holders if holder.kind == "mirror"}),
    )


def _instance_view(call: Call, entry: Entry) -> dict[str, Any]:
    stored = call.server.persistent.table.rows.get((*entry.service.key, entry.instance_id))
    return entry.instance.to_dict() | {
        "holder": entry.holder.kind,
        "holder_name": entry.holder.name,
        "check": stored and stored.check,
        "override": entry.service.overrides.get(entry.instance_id),
    }
