"""Which of this machine's addresses callers are given."""

import ipaddress
import socket
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

import psutil

from discovery.backend import Backend
from discovery.errors import ConfigurationError
from discovery.settings import Settings
from discovery.url import RegistryUrl

Address = IPv4Address | IPv6Address

# Reserved for documentation, so only a default route leads there. Nothing is sent.
_ELSEWHERE = {4: ipaddress.ip_address("192.0.2.1"), 6: ipaddress.ip_address("2001:db8::1")}
_PRIVATE_INTERFACES = ("docker", "br-", "veth", "virbr", "cni", "podman", "tun", "utun", "wg")


class Choice(NamedTuple):
    host: str
    reason: str


def choose_address(settings: Settings, bound: Sequence[str] = (), backend: Backend | None = None) -> Choice:
    """The host to advertise for a server that listens on the `bound` addresses; on all, if none is given.

    `backend` knows its registry's hosts even where the URL leaves them to the registry's own variables.
    Raises `ConfigurationError`, naming the setting that helps, if callers could not use any.
    """
    if settings.advertise_host:
        return Choice(_not_a_wildcard(settings.advertise_host), "advertise_host says so")
    addresses = [ipaddress.ip_address(host.partition("%")[0]) for host in bound or ("0.0.0.0", "::")]
    versions = sorted({address.version for address in addresses if address.is_unspecified})
    if settings.advertise_network or settings.advertise_interface:
        return _as_asked(settings, addresses, versions)
    for address in addresses:
        if not (address.is_unspecified or address.is_loopback):
            return Choice(str(address), "the server is bound to it")

    remote = dict(_remote_registries(_urls(settings, backend)))
    for name, targets in remote.items():
        for target in sorted(targets, key=lambda target: target.version):
            if target.version in versions and (source := _route_to(target)):
                return Choice(str(source), f"it routes to the registry {name}")
    for version in versions:
        if source := _route_to(_ELSEWHERE[version]):
            return Choice(str(source), "the default route starts there")
    for interface, address in _interfaces():
        if address.version in versions and not address.is_loopback:
            return Choice(str(address), f"there is no default route, and it belongs to {interface}")

    first = min(addresses, key=lambda address: (not address.is_unspecified, address.version))
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(str(first), str(first))
    why = "the machine has no other address" if versions else "the server is bound to it"
    if remote:
        raise ConfigurationError(
            f"callers of the registry {next(iter(remote))} could not reach the loopback address {host} "
            f"({why}): listen on another address, or set advertise_host (DISCOVERY_ADVERTISE_HOST)"
        )
    return Choice(host, f"{why}, and the registry is on this machine")


def _not_a_wildcard(host: str) -> str:
    if host.strip("[]") in ("0.0.0.0", "::"):
        raise ConfigurationError(f"advertise_host must be an address that can be called; got {host!r}")
    return host


def _as_asked(settings: Settings, bound: list[Address], versions: Sequence[int]) -> Choice:
    interface, network = settings.advertise_interface, None
    asked = " and ".join(
        f"{name} {value!r}"
        for name in ("advertise_interface", "advertise_network")
        if (value := getattr(settings, name))
    )
    try:
        if settings.advertise_network:
            network = ipaddress.ip_network(settings.advertise_network, strict=False)
    except ValueError as error:
        raise ConfigurationError(f"advertise_network must be like 10.0.0.0/8: {error}") from None
    usable = [(name, each) for name, each in _interfaces() if each.version in versions or each in bound]
    for name, address in usable:
        if interface in (None, name) and (network is None or address in network):
            return Choice(str(address), f"it matches {asked}")
    listed = ", ".join(f"{address} ({name})" for name, address in usable) or "none"
    raise ConfigurationError(f"no address that the server listens on matches {asked}; there are: {listed}")


def _urls(settings: Settings, backend: Backend | None) -> list[RegistryUrl]:
    if backend is None:
        return [RegistryUrl.parse(text, settings) for text in settings.url]
    return [link.backend.url for link in getattr(backend, "links", ())] or [backend.url]


def _remote_registries(urls: Sequence[RegistryUrl]) -> Iterator[tuple[str, list[Address]]]:
    """The registries that other machines use, each with the addresses that it has now."""
    for url in urls:
        if url.scheme in ("memory", "static", "dns"):
            continue
        if url.scheme == "mdns" and not url.hosts:  # it announces on every interface
            if any(not address.is_loopback for _, address in _interfaces()):
                yield str(url), []
            continue
        addresses = [_resolve(host) for host, _ in url.hosts]
        distant = [address for each in addresses for address in each if not _is_local(address)]
        if distant or not all(addresses):
            yield str(url), distant


def _is_local(address: Address) -> bool:
    return address.is_loopback or address.is_unspecified


def _resolve(host: str) -> list[Address]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []  # in Compose, a registry that has yet to start has no name
    return [ipaddress.ip_address(entry[4][0]) for entry in found]


def _route_to(target: Address) -> Address | None:
    """Connecting a UDP socket only looks the route up."""
    try:
        family = socket.AF_INET if target.version == 4 else socket.AF_INET6
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(target), 9))
            source = ipaddress.ip_address(probe.getsockname()[0])
    except OSError:
        return None
    return None if _is_local(source) or _needs_a_zone(source) else source


def _needs_a_zone(address: Address) -> bool:
    return address.version == 6 and address.is_link_local


def _interfaces() -> list[tuple[str, Address]]:
    """The addresses of the interfaces that are up: IPv4 first, bridges and tunnels last."""
    down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    found = [
        (name, address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name not in down and entry.family in (socket.AF_INET, socket.AF_INET6)
        if not _needs_a_zone(address := ipaddress.ip_address(entry.address))
    ]
    return sorted(found, key=lambda pair: (pair[0].startswith(_PRIVATE_INTERFACES), pair[1].version))
