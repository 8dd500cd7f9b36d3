"""An instance as Curator stores it, with Spring Cloud's payload."""

import codecs
import contextlib
import functools
import re
from typing import Any, Literal

import msgspec

from discovery.errors import ValidationError
from discovery.model import Registration, ServiceInstance, Status, check_weight

from .._records import MALFORMED
from .tree import node_name

_SPRING_PAYLOAD = "org.springframework.cloud.zookeeper.discovery.ZookeeperInstance"
_URI_SPEC = re.compile(r"(?:[^{}]|\{[^{}]+\})*").fullmatch

# Spring's own metadata keys, and ours for what they cannot hold.
_STATUS, _WEIGHT = "instance_status", "weight"
_OWN_STATUS, _EXACT_WEIGHT, _SCHEME = "discovery.status", "discovery.weight", "discovery.scheme"
RESERVED_KEYS = frozenset({_STATUS, _OWN_STATUS, _EXACT_WEIGHT, _SCHEME})


class ZookeeperRegistration(Registration, frozen=True, kw_only=True, gc=False):
    service_type: Literal["DYNAMIC", "STATIC", "PERMANENT"] = "DYNAMIC"
    """Only a `DYNAMIC` entry leaves with this process."""
    uri_spec: str = ""
    """Curator's template for the URI, such as `{scheme}://{address}:{port}/api`."""

    def __post_init__(self) -> None:
        Registration.__post_init__(self)
        if self.service_type not in ("DYNAMIC", "STATIC", "PERMANENT"):
            raise ValidationError(
                f"service_type must be DYNAMIC, STATIC or PERMANENT; got {self.service_type!r:.80}"
            )
        if not (isinstance(self.uri_spec, str) and len(self.uri_spec) <= 2048 and _URI_SPEC(self.uri_spec)):
            raise ValidationError(
                f"uri_spec must be up to 2048 characters with matching braces; got {self.uri_spec!r:.80}"
            )

    __hash__ = Registration.__hash__

    @property
    def ephemeral(self) -> bool:
        return self.service_type == "DYNAMIC"


class Record(msgspec.Struct, rename="camel", gc=False):
    """The fields that a reader needs. Any tool may have written the payload."""

    address: str
    id: str | None = None
    port: int | None = None
    ssl_port: int | None = None
    enabled: bool | None = None
    payload: Any = None

    @property
    def metadata(self) -> dict[str, str]:
        found = self.payload.get("metadata") if isinstance(self.payload, dict) else None
        return {
            key: value if isinstance(value, str) else msgspec.json.encode(value).decode()
            for key, value in (found.items() if isinstance(found, dict) else ())
            if value is not None
        }


_decode = msgspec.json.Decoder(Record, strict=False).decode


def read_record(data: bytes) -> Record:
    return _decode(data.removeprefix(codecs.BOM_UTF8))


def entry_name(instance_id: str) -> str:
    return node_name(instance_id.replace("%", "%25"))


def encode(registration: Registration, registered_at: int, drained: bool) -> bytes:
    metadata = {**registration.metadata, _STATUS: registration.status.value}
    if _WEIGHT in metadata or not registration.weight.is_integer():
        metadata[_EXACT_WEIGHT] = repr(registration.weight)
    elif registration.weight != 1:
        metadata[_WEIGHT] = str(int(registration.weight))
    scheme = "{scheme}"
    if registration.scheme not in ("http", "https"):
        scheme = metadata[_SCHEME] = registration.scheme
    _show_drain(metadata, drained)
    name, instance_id = registration.key
    address = "[{address}]" if ":" in registration.host else "{address}"
    own = registration if isinstance(registration, ZookeeperRegistration) else None
    return msgspec.json.encode(
        {
            "name": name,
            "id": instance_id,
            "address": registration.host,
            "port": registration.port,
            "sslPort": registration.port if registration.secure else None,
            "payload": {"@class": _SPRING_PAYLOAD, "id": instance_id, "name": name, "metadata": metadata},
            "registrationTimeUTC": registered_at,
            "serviceType": own.service_type if own else "DYNAMIC" if registration.ephemeral else "STATIC",
            "uriSpec": _uri_spec((own and own.uri_spec) or f"{scheme}://{address}:{{port}}"),
        }
    )


def decode(service_id: str, name: str, data: bytes) -> ServiceInstance:
    record = read_record(data)
    if (port := record.ssl_port or record.port) is None:
        raise ValueError("it has no port")
    metadata = record.metadata
    shown = metadata.pop(_STATUS, "")
    status = metadata.pop(_OWN_STATUS, shown).strip().upper() or "UP"
    weight = 1.0
    if (key := _EXACT_WEIGHT if _EXACT_WEIGHT in metadata else _WEIGHT) in metadata:
        with contextlib.suppress(ValueError):  # Spring, too, falls back to 1
            weight = check_weight(float(metadata[key]))
            del metadata[key]
    return ServiceInstance(
        service_id=service_id,
        instance_id=record.id if record.id and record.id != name and entry_name(record.id) == name else name,
        host=record.address,
        port=port,
        secure=bool(record.ssl_port),
        scheme=metadata.pop(_SCHEME, ""),
        metadata=metadata,
        weight=weight,
        status=Status.OUT_OF_SERVICE
        if record.enabled is False
        else Status.__members__.get(status, Status.UNKNOWN),
    )


def with_drain(data: bytes, drained: bool) -> bytes:
    """Anyone's entry, changed to show Spring's callers a drain. One with no metadata stays as it is."""
    try:
        record = msgspec.json.decode(data)
        _show_drain(record["payload"]["metadata"], drained)
    except (*MALFORMED, AttributeError, LookupError, TypeError):
        return data
    return msgspec.json.encode(record)


def _show_drain(metadata: dict[str, str], drained: bool) -> None:
    if drained:
        metadata.setdefault(_OWN_STATUS, metadata.get(_STATUS) or "UP")
        metadata[_STATUS] = Status.OUT_OF_SERVICE.value
    elif _OWN_STATUS in metadata:
        metadata[_STATUS] = metadata.pop(_OWN_STATUS)


@functools.lru_cache(maxsize=64)
def _uri_spec(template: str) -> msgspec.Raw:
    pieces = enumerate(re.split(r"[{}]", template))
    parts = [{"value": piece, "variable": index % 2 == 1} for index, piece in pieces if piece]
    return msgspec.Raw(msgspec.json.encode({"parts": parts}))
