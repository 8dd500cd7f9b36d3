"""Configurators: the rules with which operators change a provider's parameters."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from discovery.model import ServiceInstance, Status, check_metadata

from .records import DRAIN, Record, tag, to_provider
from .url import ANY, ANY_HOST, DubboUrl, ServiceKey, flag, number, split_address

_CONFIG_VERSION = "configVersion"
_CONDITIONS = ("application", "side")
_NOT_COPIED = frozenset(
    {*_CONDITIONS, _CONFIG_VERSION, "anyhost", "category", "check", "compatible_config", "dynamic"}
    | {"enabled", "group", "interface", "interfaces", "priority", "providerAddresses", "version"}
)


class Overrides:
    """The rules for one service. Where two set the same parameter, the later wins."""

    def __init__(self, registered: Sequence[DubboUrl], configured: Iterable[DubboUrl]) -> None:
        self._drained = {rule.parameters[DRAIN] for rule in registered if DRAIN in rule.parameters}
        if any(rule.protocol == "empty" for rule in registered):
            registered = []
        ordered = sorted(registered, key=lambda rule: (rule.host, number(rule.parameters, "priority", 0)))
        # By host, so that a rule for each provider does not make the work quadratic.
        self._rules: defaultdict[str, list[tuple[int, DubboUrl]]] = defaultdict(list)
        for position, rule in enumerate([*ordered, *configured]):
            if rule.protocol in ("override", "absent") and flag(rule.parameters, "enabled", True):
                self._rules[rule.host].append((position, rule))

    def apply(self, provider: Record) -> ServiceInstance:
        url, instance = provider.url, provider.instance
        parameters = url.parameters
        for _, rule in sorted({**dict(self._rules[ANY_HOST]), **dict(self._rules.get(url.host, ()))}.items()):
            if _selects(rule, url, parameters):
                changes = {
                    name: value
                    for name, value in rule.parameters.items()
                    if name not in _NOT_COPIED and not name.startswith("~")
                }
                parameters = parameters | changes if rule.protocol == "override" else changes | parameters
        if parameters is not url.parameters:
            instance = to_provider(url, parameters)
        # By tag too: the instance may have come back at another address.
        if self._drained and tag(*instance.key) in self._drained:
            return instance.replace(status=Status.OUT_OF_SERVICE)
        return instance


def _selects(rule: DubboUrl, provider: DubboUrl, parameters: dict[str, str]) -> bool:
    if rule.port not in (0, provider.port):
        return False
    if not rule.port and rule.host != ANY_HOST and _CONFIG_VERSION not in rule.parameters:
        return False  # in the older form, a host without a port is a consumer's
    if addresses := rule.parameters.get("providerAddresses"):
        accepted = {provider.address, provider.host, ANY_HOST, f"{ANY_HOST}:*", f"{ANY_HOST}:{provider.port}"}
        if accepted.isdisjoint(addresses.split(",")):
            return False
    actual = {"side": "provider"} | parameters
    return all(
        wanted in (ANY, actual.get(name.removeprefix("~")))
        for name, wanted in rule.parameters.items()
        if name in _CONDITIONS or name.startswith("~")
    )


# Since 2.7, Dubbo Admin writes rules as YAML documents in the configuration centre.


class _Item(msgspec.Struct, rename="camel"):
    parameters: dict[str, str | bool | int | float]
    type: str | None = None
    enabled: bool | None = None
    side: str | None = None
    addresses: list[str] | None = None
    provider_addresses: list[str] | None = None
    applications: list[str] | None = None
    services: list[str] | None = None
    match: object = None


class Document(msgspec.Struct, rename="camel"):
    configs: list[_Item]
    config_version: str = "v2.7"
    scope: str = "service"
    key: str = ""
    enabled: bool = True


def read_document(data: bytes) -> Document:
    document = msgspec.yaml.decode(data, type=Document, strict=False)
    list(rules_in(document, None))  # a bad address or parameter shows now, and is logged with the node's name
    return document


def rules_in(document: Document, key: ServiceKey | None) -> Iterator[DubboUrl]:
    """The document's rules that bear on the service's providers, as every consumer sees them."""
    for_application = document.scope == "application"
    for item in document.configs:
        enabled = document.enabled if item.type in (None, "general") else item.enabled
        applications = [document.key] if for_application else item.applications or [ANY]
        addresses = item.addresses or [ANY_HOST]
        if item.side == "consumer":
            if ANY not in applications or not any(each.startswith(ANY_HOST) for each in addresses):
                continue  # for particular Java consumers
            addresses = [ANY_HOST]
        if not enabled or item.match or (key and {ANY, str(key)}.isdisjoint(item.services or [ANY])):
            continue
        parameters = check_metadata(item.parameters) | {_CONFIG_VERSION: document.config_version}
        parameters |= {name: value for name, value in (key._asdict() if key else {}).items() if value}
        for address in item.provider_addresses or addresses:
            for application in applications:
                yield DubboUrl(
                    "override", *split_address(address), "", parameters | {"application": application}
                )
