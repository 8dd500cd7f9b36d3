"""Between registrations, Dubbo's URLs and instances."""

import base64
import hashlib
import re
from typing import Literal, NamedTuple
from urllib.parse import unquote_plus

import msgspec

from discovery.errors import ValidationError
from discovery.model import MAX_WEIGHT, Registration, ServiceInstance, Status, check_metadata

from .url import ANY_HOST, DubboUrl, ServiceKey, flag, number

PROVIDERS, CONSUMERS, ROUTERS, CONFIGURATORS = "providers", "consumers", "routers", "configurators"
CATEGORIES = (PROVIDERS, CONSUMERS, ROUTERS, CONFIGURATORS)

_DEFAULT_WEIGHT = 100

# Our parameters. A tag comes last, in a drain too, so a node's name ends with it.
_PREFIX = "discovery."
_TAG, _EXTRAS, DRAIN = "discovery.tag", "discovery.v1", "discovery.drain"
_TAG_LENGTH = 20
_GENERATED = frozenset(
    {"application", "category", "disabled", "dynamic", "enabled", "group", "interface", "methods"}
    | {"side", "ssl-enabled", "version", "weight"}
)
_PLAIN_KEY = re.compile(r"[\w.~-]+", re.ASCII).fullmatch
_PLAIN_VALUE = re.compile(r"[^\s&=#?]+").fullmatch


class DubboRegistration(Registration, frozen=True, kw_only=True, gc=False):
    """`service_id` is `[group/]interface[:version]`, and `scheme` is the protocol, such as `tri`."""

    application: str = ""
    """The default is the setting `name`."""
    methods: tuple[str, ...] = ()
    category: Literal["providers", "consumers", "routers", "configurators"] = "providers"
    dynamic: bool = True
    """Whether the entry leaves with this process."""
    parameters: dict[str, str] = {}
    """Written into the URL as they are, over any other of the same name."""

    def __post_init__(self) -> None:
        Registration.__post_init__(self)
        if self.category not in CATEGORIES:
            raise ValidationError(
                f"category must be one of {', '.join(CATEGORIES)}; got {self.category!r:.80}"
            )
        if type(self.dynamic) is not bool:
            raise ValidationError(f"dynamic must be true or false; got {self.dynamic!r:.80}")
        if not (isinstance(self.methods, tuple | list) and all(map(_is_word, self.methods))):
            raise ValidationError(f"methods must be a list of names; got {self.methods!r:.80}")
        if self.application != "" and not _is_word(self.application):
            raise ValidationError(f"application must be a name; got {self.application!r:.80}")
        msgspec.structs.force_setattr(self, "parameters", check_metadata(self.parameters))
        for key, value in self.parameters.items():
            if key in ("group", "interface", "version") or key.startswith(_PREFIX):
                raise ValidationError(f"parameters[{key!r}] is reserved")
            if not (_PLAIN_KEY(key) and _PLAIN_VALUE(value)):
                raise ValidationError(f"parameters[{key!r}] must be text without spaces, & = # or ?")

    __hash__ = Registration.__hash__

    @property
    def ephemeral(self) -> bool:
        return self.dynamic


class _Extras(msgspec.Struct, omit_defaults=True):
    """What Dubbo's parameters cannot hold."""

    id: str = ""
    weight: float | None = None
    status: Status = Status.OUT_OF_SERVICE
    """The owner's status, when the provider is not enabled."""
    metadata: dict[str, str] = {}


class Record(NamedTuple):
    url: DubboUrl
    key: ServiceKey
    instance: ServiceInstance
    """Before any override."""


def tag(service_id: str, instance_id: str) -> str:
    """What stays the same when an instance's URL changes."""
    return _digest(f"{service_id} {instance_id}")


def tag_in(node_name: str) -> str:
    return node_name[-_TAG_LENGTH:]


def is_drain(node_name: str) -> bool:
    return node_name[:-_TAG_LENGTH].endswith(f"{DRAIN}%3D")


def category_of(registration: Registration) -> str:
    return registration.category if isinstance(registration, DubboRegistration) else PROVIDERS


def to_url(registration: Registration, application: str | None, drained: bool = False) -> DubboUrl:
    key, category = ServiceKey.parse(registration.service_id), category_of(registration)
    own = registration if isinstance(registration, DubboRegistration) else None
    parameters, extras = key._asdict() | {"category": category}, _Extras()
    for name, value in registration.metadata.items():
        plain = _is_metadata(name) and _PLAIN_KEY(name) and _PLAIN_VALUE(value)
        (parameters if plain else extras.metadata)[name] = value
    if category in (PROVIDERS, CONSUMERS):  # in a rule, these two would be conditions
        parameters["side"] = category.removesuffix("s")
        parameters["application"] = application if _is_word(application) else ""
    if own:
        parameters["methods"] = ",".join(own.methods)
        parameters["application"] = own.application or parameters.get("application", "")
    if not registration.ephemeral:
        parameters["dynamic"] = "false"
    if registration.secure:
        parameters["ssl-enabled"] = "true"
    # A Java consumer ignores rules that would leave it no provider, but not this.
    if drained or registration.status is not Status.UP:
        parameters["enabled"], extras.status = "false", registration.status
    if registration.weight != 1:
        parameters["weight"] = str(weight := _dubbo_weight(registration.weight))
        extras.weight = None if weight / _DEFAULT_WEIGHT == registration.weight else registration.weight
    if registration.instance_id != f"{key}-{registration.host}-{registration.port}":
        extras.id = registration.instance_id
    if extras != _Extras():
        parameters[_EXTRAS] = base64.urlsafe_b64encode(msgspec.json.encode(extras)).decode().rstrip("=")
    parameters |= own.parameters if own else {}
    parameters = {name: value for name, value in sorted(parameters.items()) if value}
    parameters[_TAG] = tag(*registration.key)
    return DubboUrl(registration.scheme, registration.host, registration.port, key.interface, parameters)


def drain_rule(provider: Record) -> DubboUrl:
    """The rule with which Dubbo's own tools disable a provider."""
    parameters = {name: value for name, value in provider.key._asdict().items() if value}
    parameters |= {"category": CONFIGURATORS, "disabled": "true", "dynamic": "false"}
    parameters[DRAIN] = tag(*provider.instance.key)
    return DubboUrl("override", provider.url.host, provider.url.port, provider.key.interface, parameters)


def read(category: str, node_name: str) -> Record | None:
    url = DubboUrl.from_node_name(node_name)
    if url.protocol == "empty" and category != CONFIGURATORS:
        return None
    return to_record(category, url)


def to_record(category: str, url: DubboUrl) -> Record:
    instance = to_provider(url, url.parameters) if category == PROVIDERS else _to_listing(category, url)
    return Record(url, url.key, instance)


def to_provider(url: DubboUrl, parameters: dict[str, str]) -> ServiceInstance:
    """`parameters` are the URL's after overrides."""
    ours, extras = _TAG in url.parameters, _read_extras(url)
    weight = min(max(number(parameters, "weight", _DEFAULT_WEIGHT), 0), MAX_WEIGHT * _DEFAULT_WEIGHT)
    exact = extras.weight if extras.weight is not None and _dubbo_weight(extras.weight) == weight else None
    # No override brings back a provider that is not enabled. If that is for a drain, its own status stands.
    if not flag(url.parameters, "enabled", True):
        status = extras.status
    elif flag(parameters, "disabled", not flag(parameters, "enabled", True)):
        status = Status.OUT_OF_SERVICE
    else:
        status = Status.UP
    shown = {
        name: value
        for name, value in parameters.items()
        if (_is_metadata(name) if ours else not name.startswith(_PREFIX))
    }
    return ServiceInstance(
        service_id=str(url.key),
        # One port may serve several protocols.
        instance_id=extras.id if ours else f"{url.key}-{url.host}-{url.port}-{url.protocol}",
        host=url.host,
        port=url.port,
        scheme=url.protocol,
        secure=flag(parameters, "ssl-enabled", False),
        metadata=shown | extras.metadata,
        weight=exact or weight / _DEFAULT_WEIGHT,
        status=status,
    )


def _to_listing(category: str, url: DubboUrl) -> ServiceInstance:
    """A consumer or a rule, as an instance that nobody calls. Port 1 keeps it apart from every provider."""
    metadata = url.parameters | {"dubbo.category": category, "dubbo.address": url.address}
    if "rule" in metadata:
        metadata["rule"] = unquote_plus(metadata["rule"])
    return ServiceInstance(
        service_id=str(url.key),
        instance_id=f"{category}-{_digest(str(url))}",
        host=url.host or ANY_HOST,
        port=1,
        scheme=url.protocol,
        metadata=metadata,
        weight=0,
        status=Status.UNKNOWN,
    )


def _read_extras(url: DubboUrl) -> _Extras:
    if not (encoded := url.parameters.get(_EXTRAS)):
        return _Extras()
    extras = msgspec.json.decode(base64.urlsafe_b64decode(encoded + "=="), type=_Extras)
    if not 0 <= (extras.weight or 0) <= MAX_WEIGHT:
        raise ValueError(f"{_EXTRAS}: the weight is out of range")
    return extras


def _dubbo_weight(weight: float) -> int:
    return max(round(weight * _DEFAULT_WEIGHT), 1) if weight else 0


def _is_metadata(name: str) -> bool:
    return name not in _GENERATED and not name.startswith(_PREFIX)


def _is_word(value: object) -> bool:
    return isinstance(value, str) and bool(_PLAIN_VALUE(value))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_TAG_LENGTH]
