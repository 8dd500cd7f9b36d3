"""One accepted socket. It answers plain lookups itself, and passes anything else on to aiohttp."""

import asyncio
from typing import TYPE_CHECKING, Protocol, cast

import msgspec
from aiohttp import web

from discovery.errors import DiscoveryError
from discovery.protocol import Problem
from discovery.server.doors.lookup import Lookups, http_response

if TYPE_CHECKING:
    from discovery.server.app import Server

BUFFER_BYTES = 1024 * 1024
"""Past this much unsent data, a link is full."""
LINGER_SECONDS = 0.5
TICK_SECONDS = 1.0
IDLE_TICKS = 330
"""Longer than any long poll."""


class Links:
    """Makes a `Link` for each socket, and closes those that stay silent."""

    def __init__(self, server: "Server") -> None:
        self.all: set[Link] = set()
        self.server = server
        self.lookups = Lookups(server)
        server.every(TICK_SECONDS, self._tick)

    def __call__(self) -> "Link":
        return Link(self)

    async def close(self) -> None:
        """Give those that are closing their moment, and cut off the rest."""
        for _ in range(int(LINGER_SECONDS * 100)):
            await asyncio.sleep(0.01)
            if not any(link.closed for link in self.all):
                break
        for link in list(self.all):
            link.abort()

    async def _tick(self) -> None:
        for link in list(self.all):
            link.silent += 1
            if link.silent > IDLE_TICKS:
                link.abort()


class Tenant(Protocol):
    """What takes a link over from aiohttp."""

    def on_data(self, data: bytes) -> None: ...

    def on_room(self) -> None:
        """The link is no longer full."""

    def on_closed(self) -> None: ...


class Link(asyncio.Protocol):
    __slots__ = ("_http", "_links", "_reading", "_transport", "address", "closed", "full", "silent", "tenant")

    def __init__(self, links: Links) -> None:
        self._links = links
        self._http: asyncio.Protocol | None = None
        self._reading = True
        self.tenant: Tenant | None = None
        self.closed = self.full = False
        self.silent = 0
        """Ticks since the other end last showed life."""

    @staticmethod
    def of(request: web.Request) -> "Link":
        if not (request.transport and (link := request.transport.get_protocol())):
            raise ConnectionResetError
        return cast(Link, link)

    def write(self, data: bytes) -> None:
        if not (self.closed or self._transport.is_closing()):
            self._transport.write(data)

    def set_reading(self, reading: bool) -> None:
        if reading != self._reading and not self._transport.is_closing():
            self._reading = reading
            (self._transport.resume_reading if reading else self._transport.pause_reading)()

    def close(self) -> None:
        """End our side, and give the other a moment: closing on unread data would lose our last words."""
        if not (self.closed or self._transport.is_closing()):
            self.set_reading(True)
            (self._transport.write_eof if self._transport.can_write_eof() else self._transport.close)()
            asyncio.get_running_loop().call_later(LINGER_SECONDS, self.abort)
        self._end()

    def abort(self) -> None:
        self._transport.abort()
        self._end()

    def _end(self) -> None:
        self.closed = True
        tenant, self.tenant = self.tenant, None
        if tenant:
            tenant.on_closed()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.address: str = (transport.get_extra_info("peername") or [""])[0]
        try:
            self._links.server.operations.connect(self.address)
        except DiscoveryError as error:
            self.write(http_response(b"503 Service Unavailable", msgspec.json.encode(Problem.of(error))))
            self.close()
        else:
            self._links.all.add(self)
            self._transport.set_write_buffer_limits(BUFFER_BYTES)

    def data_received(self, data: bytes) -> None:
        self.silent = 0
        if self.tenant:
            self.tenant.on_data(data)
        elif self.closed:
            pass
        elif self._http:
            self._http.data_received(data)
        elif not self.full and (response := self._links.lookups.answer(data)):
            self._transport.write(response)
        else:
            self._http = self._links.server.http()
            self._http.connection_made(self._transport)
            if self.full:
                self._http.pause_writing()
            self._http.data_received(data)

    def pause_writing(self) -> None:
        self.full = True
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        self.full, self.silent = False, 0
        if self._http:
            self._http.resume_writing()
        if self.tenant:
            self.tenant.on_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()
        if self in self._links.all:
            self._links.all.remove(self)
            self._links.server.operations.disconnect(self.address)
        if self._http:
            self._http.connection_lost(exc)
            self._http = None
