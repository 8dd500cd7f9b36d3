"""One accepted socket. It answers plain lookups itself, and passes anything else on to aiohttp."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import msgspec
from aiohttp import web

from discovery.errors import DiscoveryError
from discovery.protocol import Problem
from discovery.server.doors.lookup import Lookups, http_response

if TYPE_CHECKING:
    from discovery.server.app import Server

BUFFER_BYTES = 1024 * 1024
"""Past this much unsent data, a link is full."""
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

    def abort(self) -> None:
        for link in list(self.all):
            link.abort()

    async def _tick(self) -> None:
        for link in list(self.all):
            link.silent += 1
            if link.silent > IDLE_TICKS:
                link.abort()


class Link(asyncio.Protocol):
    __slots__ = ("_http", "_links", "_room", "_transport", "address", "closed", "full", "on_room", "silent")

    def __init__(self, links: Links) -> None:
        self._links = links
        self._http: asyncio.Protocol | None = None
        self._room: asyncio.Future[None] | None = None
        self.closed = self.full = False
        self.silent = 0
        """Ticks since anything arrived."""
        self.on_room: Callable[[], None] | None = None

    @staticmethod
    def of(request: web.Request) -> "Link":
        if not (request.transport and (link := request.transport.get_protocol())):
            raise ConnectionResetError
        return cast(Link, link)

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self.closed = True
        self._transport.close()

    def abort(self) -> None:
        self.closed = True
        self._transport.abort()

    async def room(self) -> None:
        """Wait until the link is not full, or is closed."""
        if self.full and not self.closed:
            self._room = asyncio.get_running_loop().create_future()
            await self._room

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.address: str = (transport.get_extra_info("peername") or [""])[0]
        try:
            self._links.server.operations.connect(self.address)
        except DiscoveryError as error:
            self.write(http_response(b"503 Service Unavailable", msgspec.json.encode(Problem.of(error))))
            # Not at once: closing on an unread request would reset the connection, and lose the reason.
            self.closed = True
            asyncio.get_running_loop().call_later(0.25, self._transport.abort)
        else:
            self._links.all.add(self)
            self._transport.set_write_buffer_limits(BUFFER_BYTES)

    def data_received(self, data: bytes) -> None:
        self.silent = 0
        if self.closed:
            return
        if self._http is None:
            if not self.full and (response := self._links.lookups.answer(data)):
                self._transport.write(response)
                return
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
        self.full = False
        if self._http:
            self._http.resume_writing()
        self._wake()
        if self.on_room:
            self.on_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        if self in self._links.all:
            self._links.all.remove(self)
            self._links.server.operations.disconnect(self.address)
        if self._http:
            self._http.connection_lost(exc)
            self._http = None
        self._wake()

    def _wake(self) -> None:
        if self._room and not self._room.done():
            self._room.set_result(None)
