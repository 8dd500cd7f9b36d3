"""Eureka's JSON, and how a record is kept in it so that it reads back the same."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Raw, field

from discovery.backend import skip_record
from discovery.errors import ValidationError
from discovery.model import MAX_WEIGHT, Registration, ServiceInstance, Status

from .._records import MALFORMED

# Metadata keys for what Eureka has no field for. Each is written only when it is needed.
_ID = "discovery.id"
_SCHEME = "discovery.scheme"
_STATUS = "discovery.status"
_WEIGHT = "discovery.weight"
_LEFT = "discovery.left"
_OWN_KEYS = frozenset((_ID, _SCHEME, _STATUS, _WEIGHT, _LEFT))
_CLASS = "@class"  # Eureka drops this key, and writes it to mean "no metadata"
_SPRING_WEIGHT = "weight"

_DATA_CENTER = {"@class": "com.netflix.appinfo.InstanceInfo$DefaultDataCenterInfo", "name": "MyOwn"}
_STATUSES = {status.value: status for status in Status}
# Names and ids are path segments, and Tomcat refuses some characters there even when they are escaped.
_UNSAFE = re.compile(r"[^\w.:@$-]|^\.*$", re.ASCII)


class Key(NamedTuple):
    """Where Eureka files an entry."""

    app: str
    id: str

    @classmethod
    def of(cls, service_id: str, instance_id: str) -> "Key":
        return cls(_segment(service_id).upper(), _segment(instance_id))

    @property
    def app_path(self) -> str:
        return f"/apps/{quote(self.app, safe='')}"

    @property
    def path(self) -> str:
        return f"{self.app_path}/{quote(self.id, safe='')}"


class _Port(msgspec.Struct, frozen=True, gc=False):
    number: int = field(name="$", default=0)
    enabled: bool = field(name="@enabled", default=False)


class Entry(msgspec.Struct, frozen=True, rename="camel", gc=False):
    """One instance as Eureka lists it."""

    app: str
    host_name: str
    instance_id: str | None = None
    vip_address: str | None = None
    port: _Port = _Port()
    secure_port: _Port = _Port()
    status: str = "UP"
    overridden_status: str | None = None
    overriddenstatus: str | None = None  # as older servers spell it
    metadata: dict[str, str | None] = {}
    action_type: str | None = None
    last_updated_timestamp: int = 0
    last_dirty_timestamp: int = 0

    @property
    def key(self) -> Key:
        return Key(self.app, self.instance_id or self.host_name)

    @property
    def id(self) -> str:
        """The id that its owner gave it."""
        return self.metadata.get(_ID) or self.key.id

    @property
    def names(self) -> dict[str, str]:
        """The services that it belongs to, by their lower case. Spring looks these up, and not `app`."""
        names = map(str.strip, (self.vip_address or self.app.lower()).split(","))
        return {name.lower(): name for name in names if name}

    @property
    def override(self) -> str:
        return self.overridden_status or self.overriddenstatus or Status.UNKNOWN

    @property
    def overridden(self) -> bool:
        return self.override != Status.UNKNOWN

    @property
    def drained(self) -> bool:
        return self.override == Status.OUT_OF_SERVICE

    @property
    def own_status(self) -> Status:
        """What its owner last said, beneath any override."""
        return _STATUSES.get(self.metadata.get(_STATUS) or "", Status.UP)

    @property
    def shown_status(self) -> Status:
        if self.drained:
            return Status.OUT_OF_SERVICE
        if self.own_status is not Status.UP:
            return self.own_status
        return _STATUSES.get(self.status, Status.UNKNOWN)

    @property
    def left(self) -> bool:
        """Its owner has deregistered, and it remains only to keep an operator's drain."""
        return _LEFT in self.metadata

    def to_instance(self, name: str) -> ServiceInstance | None:
        """As a member of the service whose lower case is `name`. None if callers should not see it."""
        if self.left:
            return None
        metadata = {
            key: value or "" for key, value in self.metadata.items() if key not in _OWN_KEYS and key != _CLASS
        }
        weight = _weight(self.metadata.get(_WEIGHT))
        if weight is None and (weight := _weight(metadata.get(_SPRING_WEIGHT))) is not None:
            del metadata[_SPRING_WEIGHT]
        secure = self.secure_port.enabled
        try:
            return ServiceInstance(
                service_id=self.names[name],
                instance_id=self.id,
                host=self.host_name,
                port=(self.secure_port if secure else self.port).number,
                secure=secure,
                scheme=self.metadata.get(_SCHEME) or "",
                metadata=metadata,
                weight=1.0 if weight is None else weight,
                status=self.shown_status,
            )
        except ValidationError as error:
            skip_record("/".join(self.key), error)
            return None


class EntryReply(msgspec.Struct):
    instance: Raw


class _Application(msgspec.Struct):
    name: str = ""
    instance: Raw = Raw(b"[]")


class Listing(msgspec.Struct):
    """The whole registry, or its last few minutes of changes."""

    hash: str = field(name="apps__hashcode", default="")
    application: Raw = Raw(b"[]")

    def entries(self) -> Iterator[Entry]:
        for each in _items(self.application):
            try:
                application = msgspec.json.decode(each, type=_Application)
            except MALFORMED as error:
                skip_record("/apps", error)
                continue
            for raw in _items(application.instance):
                if entry := decode(raw, application.name):
                    yield entry


class ListingReply(msgspec.Struct):
    applications: Listing


_decode_entry = msgspec.json.Decoder(Entry, strict=False).decode


def decode(raw: Raw, where: str) -> Entry | None:
    try:
        return _decode_entry(raw)
    except MALFORMED as error:
        skip_record(where, error)
        return None


def check(registration: Registration) -> None:
    for key in registration.metadata.keys() & {_CLASS, *_OWN_KEYS}:
        raise ValidationError(f"the metadata key {key!r} is reserved on Eureka")


def stored_status(status: Status) -> Status:
    """The nearest status that Eureka knows. It renews no lease whose status is `UNKNOWN`."""
    return status if status in (Status.UP, Status.STARTING, Status.OUT_OF_SERVICE) else Status.DOWN


def encode(
    registration: Registration, status: Status, *, stamp: int, lease: int, left: bool = False
) -> dict[str, Any]:
    """The body that registers it with `status` in Eureka's own field."""
    key, secure = Key.of(*registration.key), registration.secure
    metadata = dict(registration.metadata)
    if _SPRING_WEIGHT in metadata:
        metadata[_WEIGHT] = repr(registration.weight)
    elif registration.weight != 1:
        metadata[_SPRING_WEIGHT] = repr(registration.weight).removesuffix(".0")
    if key.id != registration.instance_id:
        metadata[_ID] = registration.instance_id
    if registration.scheme not in ("http", "https"):
        metadata[_SCHEME] = registration.scheme
    if registration.status is not Status.UP:
        metadata[_STATUS] = registration.status
    if left:
        metadata[_LEFT] = "true"
    return {
        "instance": {
            "app": key.app,
            "instanceId": key.id,
            "vipAddress": registration.service_id,
            "secureVipAddress": registration.service_id,
            "hostName": registration.host,
            "ipAddr": registration.host,
            "port": {"$": registration.port, "@enabled": str(not secure).lower()},
            "securePort": {"$": registration.port if secure else 443, "@enabled": str(secure).lower()},
            "homePageUrl": f"{registration.uri}/",
            "status": status,
            "overriddenStatus": Status.OUT_OF_SERVICE if left else Status.UNKNOWN,
            "dataCenterInfo": _DATA_CENTER,
            "leaseInfo": {"renewalIntervalInSecs": lease // 3, "durationInSecs": lease},
            "metadata": metadata,
            "lastDirtyTimestamp": str(stamp),
        }
    }


def _segment(text: str) -> str:
    safe = _UNSAFE.sub("-", text)
    return text if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def _weight(text: str | None) -> float | None:
    try:
        return weight if text and 0 <= (weight := float(text)) <= MAX_WEIGHT else None
    except ValueError:
        return None


def _items(raw: Raw) -> list[Raw]:
    """Old servers write a list of one as that one alone."""
    return msgspec.json.decode(raw, type=list[Raw]) if memoryview(raw)[0] == ord("[") else [raw]
