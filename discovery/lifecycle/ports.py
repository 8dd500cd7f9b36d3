"""Finds the port that an app listens on, and makes its record."""

import contextlib
import logging
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import psutil

from discovery.backend import Backend
from discovery.errors import ConfigurationError
from discovery.lifecycle.address import choose_address
from discovery.model import Registration
from discovery.settings import Settings

logger = logging.getLogger("discovery")

NAME_THE_PORT = "set advertise_port (DISCOVERY_ADVERTISE_PORT)"


class Bound(NamedTuple):
    host: str
    port: int

    @property
    def local(self) -> tuple[str, int]:
        """Where this machine reaches it."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port


def listening(pid: int | None = None, *, descendants: bool = False) -> list[Bound]:
    """The TCP ports on which a process listens."""
    found = set()
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *(root.children(recursive=True) if descendants else ())]:
            with contextlib.suppress(psutil.Error):
                found |= {
                    Bound(connection.laddr[0].removeprefix("::ffff:"), connection.laddr[1])
                    for connection in process.net_connections("tcp")
                    if connection.status == psutil.CONN_LISTEN and connection.laddr
                }
    return sorted(found)


def once_listening(bound: Sequence[Bound]) -> list[Bound] | None:
    """This process's listeners on those ports, or None until it has one on each."""
    ports = {each.port for each in bound}
    found = [each for each in listening() if each.port in ports]
    return found if ports == {each.port for each in found} else None


def bound_to(sockets: Iterable[socket.socket]) -> list[Bound]:
    """The addresses of those sockets that are open and not Unix ones."""
    found = []
    for each in sockets:
        with contextlib.suppress(OSError):
            if isinstance(name := each.getsockname(), tuple):
                found.append(Bound(*name[:2]))
    return found


def connects(address: tuple[str, int], timeout: float = 1.0) -> bool:
    try:
        socket.create_connection(address, timeout).close()
    except OSError:
        return False
    return True


def choose_port(settings: Settings, listeners: Sequence[Bound]) -> tuple[int, list[Bound]]:
    """The port to advertise, and the listeners behind it. It never guesses."""
    own = [each for each in listeners if each.port != settings.management_port] or list(listeners)
    if port := settings.advertise_port:
        return port, [each for each in listeners if each.port == port] or own
    ports = sorted({each.port for each in own})
    if not ports:
        raise ConfigurationError(f"the server has no TCP port for HTTP: {NAME_THE_PORT} to its proxy's")
    if len(ports) > 1:
        listed = ", ".join(map(str, ports))
        raise ConfigurationError(f"any of the ports {listed} could be the app's: {NAME_THE_PORT}")
    return ports[0], own


def describe(
    settings: Settings,
    backend: Backend,
    listeners: Sequence[Bound],
    *,
    tls: bool = False,
    factory: Callable[..., Registration] = Registration,
) -> Registration:
    """The record of an app that serves on `listeners`."""
    port, own = choose_port(settings, listeners)
    hosts = [each.host for each in own]
    # Whether `::` takes IPv4 as well is up to the server.
    if hosts == ["::"] and connects(("127.0.0.1", own[0].port)):
        hosts.append("0.0.0.0")
    host, reason = choose_address(settings, hosts, backend)
    logger.info("advertising %s for %r, since %s", host, settings.name, reason)
    # What a proxy in front speaks is not known here.
    secure = settings.secure or (tls and any(each.port == port for each in own))
    return factory(
        service_id=settings.name,
        host=host,
        port=port,
        instance_id=settings.instance_id or "",
        secure=secure,
        metadata=settings.metadata,
        weight=settings.weight,
    )
