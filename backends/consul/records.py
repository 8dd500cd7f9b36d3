"""Turns registrations into Consul's service definitions, and its health entries into instances. No I/O.

An entry of ours has a heartbeat check, which passes while the process lives and is the only one that reaps.
A second check is there only while the status is not `UP`, and Consul's maintenance check only during a drain.
Each can therefore be written with the entry itself, and none undoes another.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from discovery.backend import skip_record
from discovery.errors import ValidationError
from discovery.model import Registration, ServiceInstance, Status, join_address

from .._records import MALFORMED
from .api import fits_path
from .registration import ConsulRegistration, HttpCheck
from .settings import Options

MAX_PAIRS, MAX_VALUE_BYTES, MAX_WEIGHT = 64, 512, 65535

HEARTBEAT_NOTES = "discovery-commons heartbeat, version 1"
SERVICE_MAINTENANCE = "_service_maintenance:"
_MAINTENANCE = (SERVICE_MAINTENANCE, "_node_maintenance")
_STATUS_NAME = "Instance status"
_EXTRAS = "discovery-v1-"

_PLAIN_KEY = re.compile(r"(?!consul-|discovery-v\d|secure\Z)[\w-]{1,128}", re.ASCII).fullmatch
_PLAIN_ID = re.compile(r"\w[\w.:@$-]*", re.ASCII).fullmatch


class _Extras(msgspec.Struct, omit_defaults=True):
    """What Consul has no field for: JSON, cut into the Meta values `discovery-v1-0`, `-1` and so on."""

    id: str | None = None
    scheme: str = ""
    weight: float | None = None
    metadata: dict[str, str] = {}


# Writing


def service_ids(registration: Registration) -> list[str]:
    """The Consul ids that the entry may take, best first: on one agent, all services share one set of ids."""
    digest = hashlib.sha256(repr(registration.key).encode()).hexdigest()[:12]
    words = re.sub(r"[^A-Za-z0-9]+", "-", "-".join(registration.key))[:200].strip("-")
    unique = f"{words}-{digest}".lstrip("-")
    return [registration.instance_id, unique] if _PLAIN_ID(registration.instance_id) else [unique]


def heartbeat_id(service_id: str) -> str:
    return f"service:{service_id}"


def definition(registration: Registration, consul_id: str, options: Options) -> dict[str, Any]:
    """The arguments of py-consul's `register`."""
    if not fits_path(registration.service_id):
        raise ValidationError("on Consul, service_id cannot have an empty part, . or .. between slashes")
    tags = [tag.strip() for tag in options.tags.split(",") if tag.strip()]
    http_checks = [HttpCheck(options.http_check)] if options.http_check else []
    override = False
    if isinstance(registration, ConsulRegistration):
        tags += registration.tags
        http_checks += registration.checks
        override = registration.enable_tag_override
    heartbeat = heartbeat_id(consul_id)
    checks = [
        _http_check(f"{heartbeat}:http-{number}", check, registration)
        for number, check in enumerate(http_checks, 1)
    ]
    if registration.status is not Status.UP:
        checks.append(_failing_check(f"{heartbeat}:status", _STATUS_NAME, registration.status))
    weight = min(max(1, round(registration.weight)), MAX_WEIGHT)
    extras = _Extras(
        id=None if consul_id == registration.instance_id else registration.instance_id,
        scheme="" if registration.scheme in ("http", "https") else registration.scheme,
        weight=None if weight == registration.weight else registration.weight,
    )
    return {
        "name": registration.service_id,
        "service_id": consul_id,
        "address": registration.host,
        "port": registration.port,
        "tags": list(dict.fromkeys(tags)),
        "enable_tag_override": override,
        "meta": _meta(registration, extras),
        "weights": {"Passing": weight, "Warning": weight},
        "check": {
            "CheckID": heartbeat,
            "Name": "Heartbeat",
            "Notes": HEARTBEAT_NOTES,
            "Status": "passing",
            "TTL": _duration(options.ttl),
            "DeregisterCriticalServiceAfter": _duration(options.reap_after),
        },
        "extra_checks": checks,
    }


def maintenance_check(consul_id: str, reason: str) -> dict[str, Any]:
    """Consul knows maintenance mode by its check's id, so an entry can be born in it."""
    return _failing_check(SERVICE_MAINTENANCE + consul_id, "Service Maintenance Mode", reason)


def _failing_check(check_id: str, name: str, notes: str) -> dict[str, Any]:
    return {"CheckID": check_id, "Name": name, "Notes": notes, "Status": "critical", "TTL": "87600h"}


def _http_check(check_id: str, check: HttpCheck, instance: ServiceInstance) -> dict[str, Any]:
    origin = f"{'https' if instance.secure else 'http'}://{join_address(instance.host, instance.port)}"
    return {
        "CheckID": check_id,
        "Name": "HTTP check",
        "Status": "passing",
        "HTTP": origin + check.url if check.url.startswith("/") else check.url,
        "Interval": _duration(check.interval),
        "Timeout": _duration(check.timeout),
        "TLSSkipVerify": check.tls_skip_verify,
    }


def _duration(seconds: float) -> str:
    return f"{max(1, round(seconds * 1000))}ms"


def _meta(registration: Registration, extras: _Extras) -> dict[str, str]:
    plain: dict[str, str] = {}
    for key, value in registration.metadata.items():
        fits = _PLAIN_KEY(key) and len(value.encode()) <= MAX_VALUE_BYTES
        (plain if fits else extras.metadata)[key] = value
    while True:
        text = json.dumps(msgspec.to_builtins(extras), separators=(",", ":")).removeprefix("{}")
        pieces = [text[start : start + MAX_VALUE_BYTES] for start in range(0, len(text), MAX_VALUE_BYTES)]
        if len(plain) + len(pieces) < MAX_PAIRS:  # and one for `secure`
            packed = {f"{_EXTRAS}{number}": piece for number, piece in enumerate(pieces)}
            return plain | packed | {"secure": str(registration.secure).lower()}
        if not plain:
            limit = (MAX_PAIRS - 1) * MAX_VALUE_BYTES
            raise ValidationError(f"metadata takes {len(text)} bytes on Consul; the limit is {limit}")
        extras.metadata.update([plain.popitem()])


# Reading


class Check(msgspec.Struct, rename="pascal", gc=False):
    id: str = msgspec.field(name="CheckID")
    status: str
    node: str = ""
    service_name: str = ""
    name: str = ""
    notes: str = ""
    output: str = ""
    type: str = ""
    modify_index: int = 0

    @property
    def silent(self) -> bool:
        """Whether nobody has reported, as against reporting a failure. A restarted agent has no output."""
        expired = not self.output or self.output.startswith("TTL expired")
        return self.id == "serfHealth" or (self.type == "ttl" and expired)


class _Weights(msgspec.Struct, rename="pascal", gc=False):
    passing: int = 1
    warning: int = 1


class Service(msgspec.Struct, rename="pascal", gc=False):
    id: str = msgspec.field(name="ID")
    name: str = msgspec.field(name="Service")
    address: str = ""
    port: int = 0
    tags: list[str] | None = None
    meta: dict[str, str] | None = None
    weights: _Weights | None = None
    modify_index: int = 0


class Node(msgspec.Struct, rename="pascal", gc=False):
    name: str = msgspec.field(name="Node")
    address: str = ""


class _Health(msgspec.Struct, rename="pascal", gc=False):
    node: Node
    service: Service
    checks: list[Check] | None = None


class Entry(NamedTuple):
    """An instance, and what Consul knows about it besides."""

    instance: ServiceInstance
    service: Service
    node: Node
    ours: bool
    """Whether this SDK wrote it."""
    maintenance: str | None
    """The reason for the service's maintenance mode, if it is in it."""
    silent: frozenset[str]
    """The checks that nobody has reported to, if nothing else keeps callers away."""


_decode_health = msgspec.json.Decoder(_Health).decode


def read_entries(name: str, records: Iterable[msgspec.Raw]) -> dict[str, Entry]:
    """By instance id. Spring's default id is the same on every host, so ids that clash get `@node`."""
    by_id: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
    for record in records:
        where = name
        try:
            health = _decode_health(record)
            where = f"{name}/{health.service.id}"
            if health.service.name != name:  # Consul ignores case
                continue
            entry = _entry(health)
        except MALFORMED as error:
            skip_record(where, error)
            continue
        # An instance that moved to another agent has left a copy behind, until that is reaped.
        copies, address = by_id[entry.instance.instance_id], entry.instance.address
        copies[address] = max(entry, copies[address], key=_freshness) if address in copies else entry
    return {
        instance_id if len(copies) == 1 else f"{instance_id}@{entry.node.name}": entry
        for instance_id, copies in by_id.items()
        for entry in copies.values()
    }


def instances(entries: dict[str, Entry]) -> list[ServiceInstance]:
    return [
        instance if instance.instance_id == instance_id else instance.replace(instance_id=instance_id)
        for instance_id, (instance, *_) in entries.items()
    ]


def _freshness(entry: Entry) -> tuple[bool, int]:
    return not entry.silent, entry.service.modify_index


def _entry(health: _Health) -> Entry:
    service, checks = health.service, health.checks or []
    ours = any(check.notes == HEARTBEAT_NOTES for check in checks)
    metadata = dict(service.meta or {})
    pieces: list[str] = []
    while (piece := metadata.pop(f"{_EXTRAS}{len(pieces)}", None)) is not None:
        pieces.append(piece)
    extras = msgspec.json.decode("".join(pieces), type=_Extras) if pieces else _Extras()
    if not ours:  # Spring Cloud 2 keeps its metadata in tags
        pairs = (tag.partition("=") for tag in service.tags or ())
        metadata = {key: value for key, equals, value in pairs if key and equals} | metadata
    secure = metadata.pop("secure", "").lower() == "true"
    failing = [check for check in checks if check.status not in ("passing", "warning")]
    weights = service.weights or _Weights()
    weight = weights.warning if any(check.status == "warning" for check in checks) else weights.passing
    instance = ServiceInstance(
        service_id=service.name,
        instance_id=extras.id or service.id,
        host=service.address or health.node.address,
        port=service.port,
        secure=secure,
        scheme=extras.scheme,
        metadata=metadata | extras.metadata,
        weight=float(weight) if extras.weight is None else extras.weight,
        status=(declared := _declared_status(failing)) or (Status.DOWN if failing else Status.UP),
    )
    maintenance = next((check.notes for check in failing if check.id.startswith(SERVICE_MAINTENANCE)), None)
    silent = not declared and all(check.silent for check in failing)
    return Entry(
        instance, service, health.node, ours, maintenance, frozenset(check.id for check in failing if silent)
    )


def _declared_status(failing: list[Check]) -> Status | None:
    if any(check.id.startswith(_MAINTENANCE) for check in failing):
        return Status.OUT_OF_SERVICE
    for check in failing:
        if check.name == _STATUS_NAME and check.id.endswith(":status"):
            return Status.__members__.get(check.notes, Status.DOWN)
    return None
