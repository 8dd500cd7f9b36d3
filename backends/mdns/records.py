"""Instances as DNS-SD records. No I/O.

DNS-SD's names are too short and too plain for ours, so all services share one type, and each TXT record
holds its whole instance: JSON, cut into the keys `0`, `1` and so on.
"""

import hashlib
import ipaddress
import re
from typing import NamedTuple

import msgspec
from zeroconf import ServiceInfo

from discovery.errors import ValidationError
from discovery.model import DEFAULT_NAMESPACE, Registration, ServiceInstance

TYPE = "_discovery._tcp.local."
MAX_RECORD_BYTES = 8000
"""An mDNS packet holds 8,966."""
_PIECE_BYTES = 250
_TTL = 120


class Announcement(NamedTuple):
    instance: ServiceInstance
    namespace: str
    revision: int
    """Grows with each write, since responders may send an old answer after a new one. Other tools' is 0."""


def record_name(registration: Registration, namespace: str) -> str:
    digest = hashlib.sha256(repr((namespace, *registration.key)).encode()).hexdigest()[:16]
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', registration.service_id)[:40]}-{digest}.{TYPE}"


def encode(registration: Registration, namespace: str, revision: int) -> ServiceInfo:
    text = msgspec.json.encode(registration.to_instance())
    if len(text) > MAX_RECORD_BYTES:
        raise ValidationError(
            f"with its metadata the record takes {len(text)} bytes; the limit on mDNS is {MAX_RECORD_BYTES}"
        )
    pieces = [text[start : start + _PIECE_BYTES] for start in range(0, len(text), _PIECE_BYTES)]
    properties = {"txtvers": "1", "namespace": namespace, "revision": str(revision)}
    name = record_name(registration, namespace)
    try:
        addresses, server = [ipaddress.ip_address(registration.host).packed], f"{name.split('.')[0]}.local."
    except ValueError:
        addresses, server = [], f"{registration.host.rstrip('.')}."
        if not all(0 < len(label) < 64 for label in server.split(".")[:-1]):
            raise ValidationError(f"host must be a DNS name; got {registration.host!r:.80}") from None
    return ServiceInfo(
        TYPE,
        name,
        port=registration.port,
        properties=properties | {str(number): piece for number, piece in enumerate(pieces)},
        server=server,
        addresses=addresses,
        other_ttl=_TTL,
    )


def is_whole(info: ServiceInfo) -> bool:
    """Whether the TXT record says everything. Another tool's entry needs its SRV and addresses too."""
    return b"revision" in info.properties and b"0" in info.properties


def decode(info: ServiceInfo) -> Announcement:
    """Raises one of `MALFORMED` for a malformed record."""
    pairs = {key.decode(): value or b"" for key, value in info.properties.items() if key}
    if pairs.pop("txtvers", b"1") != b"1":
        raise ValueError("its txtvers is not 1")
    namespace = pairs.pop("namespace", b"").decode() or DEFAULT_NAMESPACE
    if is_whole(info):
        text = b"".join(pairs.get(str(number), b"") for number in range(len(pairs)))
        return Announcement(
            msgspec.json.decode(text, type=ServiceInstance), namespace, int(pairs["revision"])
        )
    metadata = {key: value.decode() for key, value in pairs.items()}
    instance = ServiceInstance(
        service_id=metadata.pop("name", ""),
        instance_id=info.get_name(),
        host=next(iter(info.parsed_addresses()), info.server or ""),
        port=info.port or 0,
        secure=metadata.pop("secure", "").lower() == "true",
        weight=info.weight or 1,
        metadata=metadata,
    )
    return Announcement(instance, namespace, 0)
