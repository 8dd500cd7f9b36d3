"""What the balanced HTTP clients share, apart from the decisions in `discovery.balancing`."""

import contextlib
import contextvars
import functools
import os
import socket
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit, urlunsplit

from discovery.balancing.member import Member
from discovery.balancing.service import Service
from discovery.errors import DiscoveryError
from discovery.model import ServiceInstance

REDIRECTS = frozenset((301, 302, 303, 307, 308))
DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


class RefusedRedirectError(DiscoveryError):
    """A site that is not a service redirected to one."""


def scheme_for(asked: str, instance: ServiceInstance) -> str:
    """TLS if the instance or the caller wants it: `https://orders` is never sent in the clear."""
    return asked + "s" if instance.secure and asked in ("http", "ws") else asked


def as_client_error(kind: type[Exception], error: DiscoveryError) -> Exception:
    """The error as both the client library's type and its own."""
    return _blend(kind, type(error), str(error))


def _blend(kind: Any, own: Any, message: str) -> Exception:
    return _blended_type(kind, own)(message)


@functools.cache
def _blended_type(kind: Any, own: Any) -> type[Exception]:
    def reduce(self: Exception) -> tuple[Any, ...]:  # task queues pickle what a task raised
        return _blend, (kind, own, str(self))

    return type(own.__name__, (kind, own), {"__module__": own.__module__, "__reduce__": reduce})


# Redirects


class Hop(NamedTuple):
    """Where the redirect that led to a request came from."""

    service: Service | None
    """None for a site that is not a service."""
    member: Member | None = None
    """The instance that it named."""


OUTSIDE = Hop(None)


def check_hop(hop: Hop | None, host: str) -> None:
    if hop and not hop.service:
        raise RefusedRedirectError(f"refused a redirect from an outside site to the service {host!r}")


def pinned_by(hop: Hop | None, service: Service) -> Member | None:
    return hop.member if hop and hop.service is service else None


def follow(service: Service, url: str, location: str) -> tuple[Hop, str]:
    """The hop that a service's redirect starts, and its `Location` as the caller should see it.

    Frameworks build redirects from `Host`, which names the instance. With the service's name put back,
    cookies and credentials follow and proxies stay out, and the hop leads to the instance that was named.
    """
    with contextlib.suppress(ValueError):  # the client reports a malformed one
        asked, target = urlsplit(url), urlsplit(urljoin(url, location))
        address = target.hostname, target.port or DEFAULT_PORTS.get(target.scheme)
        if target.netloc != asked.netloc:
            for member in service.members():
                if (member.instance.host.lower(), member.instance.port) == address:
                    scheme = (
                        asked.scheme if member.instance.secure or target.scheme == "http" else target.scheme
                    )
                    return Hop(service, member), urlunsplit((scheme, asked.netloc, *target[2:]))
    return Hop(service), location


def from_environment(proxy: str, environment: Mapping[str, str]) -> bool:
    """Whether a proxy is one of `urllib.request.getproxies()`. Clients do not say where theirs came from."""

    def address(url: str) -> str:
        return url.rpartition("://")[2].rpartition("@")[2].rstrip("/").lower().removesuffix(":80")

    return address(proxy) in map(address, environment.values())


# Connections


def silence_options(seconds: float) -> list[tuple[int, int, int]]:
    """Have the kernel break a connection whose peer acknowledges nothing, as when its host is gone.

    A connect timeout cannot catch that once the connection is made. It needs Linux. 0 turns it off.
    """
    if not hasattr(socket, "TCP_USER_TIMEOUT"):
        return []
    return [
        (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000)),
        # Probes give the peer something to acknowledge while its answer is awaited.
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, bool(seconds)),
        (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, min(max(1, int(seconds / 2)), 3600)),
        (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1),
    ]


class Tripwire:
    """One connection's `silence_options`, which each request that it carries sets for itself."""

    __slots__ = ("_seconds", "_socket")

    def __init__(self, connected: Any, seconds: float = 0.0) -> None:
        self._socket, self._seconds = connected, seconds

    def set(self, seconds: float) -> None:
        if seconds != self._seconds and self._socket is not None:
            self._seconds = seconds
            with contextlib.suppress(OSError):  # closed meanwhile, or not TCP
                for option in silence_options(seconds):
                    self._socket.setsockopt(*option)


class Wire:
    """What an attempt and the connection that carries it tell each other, through the client library."""

    __slots__ = ("connect_timeout", "connecting", "sent", "silence_limit", "tripwire")

    def __init__(self, connect_timeout: float, silence_limit: float) -> None:
        self.connect_timeout, self.silence_limit = connect_timeout, silence_limit
        self.connecting = self.sent = False
        self.tripwire: Tripwire | None = None

    def disarm(self) -> None:
        """For a response that the caller will go on reading: no retry could make up for breaking it."""
        if self.tripwire:
            self.tripwire.set(0.0)


current_wire: contextvars.ContextVar[Wire | None] = contextvars.ContextVar("wire", default=None)


def arm(tripwire: Tripwire, wire: Wire | None) -> None:
    """A request is about to be written to the tripwire's connection."""
    if wire:
        wire.sent, wire.tripwire = True, tripwire
    tripwire.set(wire.silence_limit if wire else 0.0)


# Forks


pooled: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""Clients whose `drop_pools` runs in a forked child, which must not talk on its parent's connections."""


def _after_fork() -> None:
    for client in list(pooled):
        client.drop_pools()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
