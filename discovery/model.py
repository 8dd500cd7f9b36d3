"""The records that every part of the SDK exchanges."""

import enum
import ipaddress
import math
import re
from collections.abc import Mapping
from typing import Any, Self

import msgspec
from msgspec.structs import force_setattr

from discovery.errors import ValidationError

DEFAULT_NAMESPACE = "public"
EVERY_SERVICE = "*"

MAX_NAME_LENGTH = 255
MAX_ID_LENGTH = 1024
MAX_METADATA_KEYS = 256
MAX_METADATA_LENGTH = 64 * 1024
MAX_WEIGHT = 1_000_000

# `@`, `/`, `:` and `$` are for Nacos groups and Dubbo interfaces.
_NAME = re.compile(rf"\w[\w.$:/@-]{{0,{MAX_NAME_LENGTH - 1}}}", re.ASCII).fullmatch
_HOST_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII).fullmatch
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]{0,31}").fullmatch


class Status(enum.StrEnum):
    """Only an instance that is `UP` may be called."""

    UP = "UP"
    DOWN = "DOWN"
    """Its health check fails."""
    STARTING = "STARTING"
    OUT_OF_SERVICE = "OUT_OF_SERVICE"
    """Its owner or an operator took it out of rotation."""
    PENDING = "PENDING"
    """It waits for an operator's approval."""
    REJECTED = "REJECTED"
    UNKNOWN = "UNKNOWN"

    @classmethod
    def _missing_(cls, value: object) -> Self:
        raise ValidationError(f"status must be one of {', '.join(cls)}; got {value!r:.80}")


class ServiceInstance(msgspec.Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """One address at which a service answers. A malformed one raises `ValidationError`."""

    service_id: str
    host: str
    port: int
    instance_id: str = ""
    """Unique within the service. The default is made of name, host and port."""
    secure: bool = False
    scheme: str = "http"
    """It becomes `https` if the instance is secure."""
    metadata: dict[str, str] = {}
    weight: float = 1.0
    status: Status = Status.UP

    def __post_init__(self) -> None:
        # A registry runs this for every record that it takes, so the usual case calls little.
        name, host, port, weight = self.service_id, self.host, self.port, self.weight
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or name == EVERY_SERVICE:
            raise _invalid("service_id", f"a name of 1 to {MAX_NAME_LENGTH} characters", name)
        if not (isinstance(host, str) and _HOST_NAME(host)):
            force_setattr(self, "host", _bare_ipv6(host))
        if type(port) is not int or not 0 < port < 65536:
            raise _invalid("port", "an integer from 1 to 65535", port)
        if type(weight) is not float or not 0 <= weight <= MAX_WEIGHT:
            force_setattr(self, "weight", check_weight(weight))
        if self.instance_id == "":
            force_setattr(self, "instance_id", self._default_id())
        elif not isinstance(self.instance_id, str) or len(self.instance_id) > MAX_ID_LENGTH:
            raise _invalid("instance_id", f"text of up to {MAX_ID_LENGTH} characters", self.instance_id)
        if type(self.status) is not Status:
            force_setattr(self, "status", Status(self.status))
        if type(self.secure) is not bool:
            raise _invalid("secure", "true or false", self.secure)
        if self.secure or self.scheme != "http":
            self._settle_scheme()

    def _settle_scheme(self) -> None:
        if self.scheme in ("", "http"):
            force_setattr(self, "scheme", "https" if self.secure else "http")
        elif self.scheme == "https":
            force_setattr(self, "secure", True)
        elif not (isinstance(self.scheme, str) and _SCHEME(self.scheme)):
            raise _invalid("scheme", "a lower-case URL scheme", self.scheme)

    def _default_id(self) -> str:
        return f"{self.service_id}-{self.host}-{self.port}"

    def __hash__(self) -> int:
        return hash((self.service_id, self.instance_id))

    @property
    def key(self) -> tuple[str, str]:
        """What identifies the instance within a namespace."""
        return self.service_id, self.instance_id

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def uri(self) -> str:
        return f"{self.scheme}://{self.address}"

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some fields changed. A default id and scheme follow the change."""
        fields = msgspec.structs.asdict(self)
        if self.instance_id == self._default_id():
            fields["instance_id"] = ""
        if "secure" in changes and self.scheme in ("http", "https"):
            fields["scheme"] = ""
        if changes.get("scheme") == "http":
            fields["secure"] = False
        return type(self)(**fields | changes)

    def to_dict(self) -> dict[str, Any]:
        """The portable fields and `uri`, ready for JSON."""
        return {name: getattr(self, name) for name in (*ServiceInstance.__struct_fields__, "uri")}


class Registration(ServiceInstance, frozen=True, kw_only=True, gc=False):
    """An instance that this process announces. A backend extends it with the fields that are its own.

    It is checked more strictly than an instance that some other tool wrote: what it accepts can be called.
    """

    def __post_init__(self) -> None:
        ServiceInstance.__post_init__(self)
        if not _NAME(self.service_id):
            wanted = "ASCII letters, digits and _ . - : / @ $, starting with a letter, digit or _"
            raise _invalid("service_id", wanted, self.service_id)
        if self.host in ("0.0.0.0", "::"):
            raise _invalid("host", "an address that can be called", self.host)
        if not self.instance_id.isprintable():
            raise _invalid("instance_id", "printable text", self.instance_id)
        force_setattr(self, "metadata", check_metadata(self.metadata))

    __hash__ = ServiceInstance.__hash__

    @property
    def ephemeral(self) -> bool:
        """Whether the entry leaves with this process."""
        return True

    def to_instance(self) -> ServiceInstance:
        """The portable part, as a caller sees it."""
        return ServiceInstance(**{name: getattr(self, name) for name in ServiceInstance.__struct_fields__})


class Split(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Send `percent` of the calls to the instances whose metadata has `key` = `value`."""

    key: str
    value: str
    percent: float

    def __post_init__(self) -> None:
        if not self.key:
            raise _invalid("key", "a metadata key", self.key)
        if not 0 <= self.percent <= 100:
            raise _invalid("percent", "a number from 0 to 100", self.percent)


class Policy(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How an operator wants a service's callers to balance. A caller's own setting wins."""

    strategy: str | None = None
    splits: tuple[Split, ...] = ()


NO_POLICY = Policy()


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of one service at one moment."""

    service_id: str
    instances: tuple[ServiceInstance, ...] = ()
    """Those that may be called."""
    all_instances: tuple[ServiceInstance, ...] = ()
    """Those of every status."""
    stale: bool = False
    """The registry is out of reach, or has yet to confirm some of the instances."""
    policy: Policy = NO_POLICY
    revision: int = 0
    """Grows by one with each snapshot of this service. It means nothing outside this process."""
    changed: tuple[ServiceInstance, ...] = ()
    """Instances of any status that are new or different since the revision before."""
    removed: tuple[ServiceInstance, ...] = ()
    """Instances that left since the revision before."""

    @property
    def known(self) -> bool:
        """Whether the registry lists any instance, callable or not."""
        return bool(self.all_instances)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_weight(weight: object) -> float:
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight <= MAX_WEIGHT:
        raise _invalid("weight", f"a number from 0 to {MAX_WEIGHT}", weight)
    return float(weight)


def check_metadata(metadata: object) -> dict[str, str]:
    """A copy in which numbers and booleans have become text."""
    if not isinstance(metadata, dict | Mapping):
        raise _invalid("metadata", "a mapping", metadata)
    if len(metadata) > MAX_METADATA_KEYS:
        raise ValidationError(f"metadata has {len(metadata)} keys; the limit is {MAX_METADATA_KEYS}")
    checked, length = {}, 0
    for key, value in metadata.items():
        if not (isinstance(key, str) and key and key.isprintable()):
            raise _invalid("a metadata key", "printable text", key)
        if not (type(value) is str and value.isascii()):
            value = _metadata_text(key, value)
        checked[key] = value
        length += len(key) + len(value)
    if length > MAX_METADATA_LENGTH:
        raise ValidationError(f"metadata has {length} characters; the limit is {MAX_METADATA_LENGTH}")
    return checked


def _metadata_text(key: str, value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    if isinstance(value, str) and not re.search("[\ud800-\udfff]", value):
        return str(value)
    raise _invalid(f"metadata[{key!r}]", "text, a number or a boolean", value)


def _bare_ipv6(host: object) -> str:
    try:
        return str(ipaddress.IPv6Address(str(host).removeprefix("[").removesuffix("]")))
    except ValueError:
        raise _invalid("host", "a host name or an IP address, with no scheme or port", host) from None


def _invalid(field: str, wanted: str, value: object) -> ValidationError:
    return ValidationError(f"{field} must be {wanted}; got {value!r:.80}")
