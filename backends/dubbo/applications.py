"""Dubbo 3's application-level entries: one for each process, whatever it exports."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from discovery.model import ServiceInstance, Status

from ..zookeeper import curator
from .url import DubboUrl


class _Endpoint(msgspec.Struct):
    protocol: str
    port: int


class Process(NamedTuple):
    instance: ServiceInstance
    endpoints: list[_Endpoint]
    revision: str | None
    """Where the list of its exports is stored. None if only the process itself can tell."""


class _Export(msgspec.Struct):
    name: str
    protocol: str
    port: int | None = None
    path: str | None = None
    group: str | None = None
    version: str | None = None
    params: dict[str, str] = {}


class Exports(msgspec.Struct):
    services: dict[str, _Export] = {}


def read_process(application: str, name: str, data: bytes) -> Process | None:
    """None for Spring Cloud's entries, which share the root, and for a process that exports nothing."""
    record = curator.read_record(data)
    metadata = record.metadata
    if (revision := metadata.get("dubbo.metadata.revision", "0")) in ("", "0"):
        return None
    endpoints = msgspec.json.decode(metadata.get("dubbo.endpoints", "[]"), type=list[_Endpoint], strict=False)
    endpoints = endpoints or [_Endpoint("dubbo", record.port or 0)]
    instance = ServiceInstance(
        service_id=application,
        instance_id=name,
        host=record.address,
        port=record.port or endpoints[0].port,
        scheme=next((each for each in endpoints if each.port == record.port), endpoints[0]).protocol,
        metadata=metadata,
        status=Status.OUT_OF_SERVICE if record.enabled is False else Status.UP,
    )
    stored = metadata.get("dubbo.metadata.storage-type") == "remote"
    return Process(instance, endpoints, revision if stored else None)


def read_exports(data: bytes) -> Exports:
    return msgspec.json.decode(data, type=Exports, strict=False)


def read_mapping(data: bytes) -> list[str]:
    return sorted({name.strip() for name in data.decode().split(",")} - {""})


def providers_in(process: Process, exports: Exports | None, interface: str) -> Iterator[DubboUrl]:
    """Without the list of exports, group and version are unknown, and are left out."""
    common = {"application": process.instance.service_id, "interface": interface}
    if process.instance.status is not Status.UP:
        common["enabled"] = "false"
    ports = {endpoint.protocol: endpoint.port for endpoint in process.endpoints}
    listed = exports.services.values() if exports else [_Export(interface, protocol) for protocol in ports]
    for export in listed:
        if export.name == interface:
            port = max(export.port or 0, 0) or ports.get(export.protocol, process.instance.port)
            named = {name: value for name in ("group", "version") if (value := getattr(export, name))}
            parameters = export.params | named | common
            yield DubboUrl(export.protocol, process.instance.host, port, export.path or interface, parameters)
