"""The REST routes for providers and callers: register, renew, look up."""

import asyncio
import re
from typing import Any

import msgspec
from aiohttp import web

from discovery.errors import ValidationError
from discovery.model import Registration, ServiceInstance, Status
from discovery.protocol import Check, Persistent
from discovery.server.doors.guard import json_response
from discovery.server.doors.lookup import list_headers
from discovery.server.doors.polls import Poll
from discovery.server.doors.routes import INSTANCE, SERVICE, Call, Routes

DEFAULT_TTL = 15.0

routes = Routes()


class Lookup(Poll):
    all: bool = False


class Offer(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """An instance to register, on a lease of `ttl` seconds or as a persistent one."""

    host: str
    port: int
    service_id: str = ""
    instance_id: str = ""
    secure: bool = False
    scheme: str = ""
    uri: str = ""
    metadata: dict[str, str | int | float | bool] = {}
    weight: float = 1.0
    status: Status = Status.UP
    ttl: float | None = None
    persistent: bool = False
    check: Check | None = None

    def to_registration(self, name: str) -> Registration:
        if self.service_id not in ("", name):
            raise ValidationError(f"service_id must be that of the path; got {self.service_id!r:.80}")
        if self.check and not self.persistent:
            raise ValidationError("check needs persistent: the server checks only what it stores")
        if self.persistent and self.ttl is not None:
            raise ValidationError("ttl is for a lease, and a persistent instance has none")
        fields = {field: getattr(self, field) for field in Registration.__struct_fields__}
        fields["service_id"] = name
        return Registration(**fields)


class Registered(ServiceInstance, frozen=True, kw_only=True):
    ttl: float | None


class Lease(msgspec.Struct):
    ttl: float


class Scrape(msgspec.Struct):
    service: tuple[str, ...] = ()


class Targets(msgspec.Struct):
    targets: list[str]
    labels: dict[str, str]


@routes.add("GET", "/v1/services")
async def list_services(call: Call) -> list[str]:
    """The services that have instances."""
    return sorted(call.server.operations.names(call.caller, call.namespace))


@routes.add("GET", SERVICE + "/instances", answer=list[ServiceInstance])
async def look_up(call: Call, query: Lookup) -> web.Response:
    """The instances that may be called, or `all`. With `index`, waits for a change."""
    server = call.server
    service = server.operations.query(call.caller, call.namespace, call.name)
    if query.index == service.revision:
        await server.polls.wait(service.key, query.wait)
        server.tokens.confirm(call.caller)
        service = server.registry.service(*service.key)
    return json_response(
        service.encoded_in_full(everything=query.all), headers=list_headers(server.registry, service)
    )


@routes.add("POST", SERVICE + "/instances", answer=Registered | list[Registered])
async def register(call: Call, body: Offer | list[Offer]) -> Any:
    """Register or replace instances, all or none."""
    operations, offers = call.server.operations, body if isinstance(body, list) else [body]
    instances = [offer.to_registration(call.name) for offer in offers]
    terms = {
        None if offer.persistent else DEFAULT_TTL if offer.ttl is None else offer.ttl for offer in offers
    }
    if len(terms) != 1:
        raise ValidationError("a list needs one instance or more, all with the same ttl and persistent")
    if (ttl := terms.pop()) is None:
        batch = [Persistent(instance, offer.check) for instance, offer in zip(instances, offers, strict=True)]
        await operations.persist(call.caller, call.namespace, batch)
    else:
        await operations.lease(call.caller, call.namespace, instances, ttl)
    answers = [instance.to_dict() | {"ttl": ttl} for instance in instances]
    return answers if isinstance(body, list) else answers[0]


@routes.add("PUT", INSTANCE + "/lease")
async def renew(call: Call) -> Lease:
    """Renew the instance's lease. On 404, register again."""
    return Lease(await call.server.operations.renew(call.caller, call.key))


@routes.add("DELETE", INSTANCE)
async def deregister(call: Call) -> None:
    """End the instance's lease, or remove a persistent one."""
    server = call.server
    await server.operations.revoke(call.caller, call.key)
    if call.key in server.persistent.table.rows:
        await server.operations.forget(call.caller, call.namespace, [call.key[1:]])
    entry = server.registry.service(call.namespace, call.name).entries.get(call.key[2])
    if entry and entry.holder.kind in ("connection", "nacos", "mirror", "peer"):
        raise ValidationError(f"{call.key[2]!r} stays listed while its owner holds it: stop it, or drain it")


@routes.add("GET", "/v1/prometheus")
async def prometheus_targets(call: Call, query: Scrape) -> list[Targets]:
    """Targets for Prometheus' HTTP service discovery: every HTTP instance that has passed review."""
    operations, groups = call.server.operations, list[Targets]()
    for name in query.service or operations.names(call.caller, call.namespace):
        for entry in list(operations.query(call.caller, call.namespace, name).entries.values()):
            reviewed = entry.status not in (Status.PENDING, Status.REJECTED)
            if reviewed and (instance := entry.instance).scheme in ("http", "https"):
                groups.append(_target(call.namespace, instance))
                if len(groups) % 500 == 0:
                    await asyncio.sleep(0)  # a large fleet must not hold up pushes
    return groups


def _target(namespace: str, instance: ServiceInstance) -> Targets:
    facts = {
        "namespace": namespace,
        "service": instance.service_id,
        "instance_id": instance.instance_id,
        "status": instance.status.value,
    }
    facts |= {f"metadata_{re.sub('[^A-Za-z0-9]', '_', key)}": text for key, text in instance.metadata.items()}
    labels = {f"__meta_discovery_{key}": text for key, text in facts.items()}
    return Targets(
        [instance.address], {"service": instance.service_id, "__scheme__": instance.scheme, **labels}
    )
