"""The native protocol's door. It holds the connections, and each connection holds its instances."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import WSCloseCode, web

from discovery import protocol
from discovery.errors import RegistryUnavailableError, ValidationError
from discovery.model import MAX_NAME_LENGTH
from discovery.protocol import Reply
from discovery.server.doors.connection import Connection
from discovery.server.doors.guard import CALLER, namespace_of
from discovery.server.doors.link import TICK_SECONDS, Link
from discovery.server.doors.push import Pusher, frame
from discovery.server.events import Dismissed, StaleChanged
from discovery.server.state import Holder
from discovery.server.tokens import TokensChanged

if TYPE_CHECKING:
    from discovery.server.app import Server

logger = logging.getLogger("discovery.server")

# Silence is counted in the links' ticks, so that a pause of the server is not taken for its clients'.
PING_TICKS = 3
DEAD_TICKS = 8


class WebSocketDoor:
    def __init__(self, server: "Server") -> None:
        self.connections: set[Connection] = set()
        self._by_identity: dict[object, Connection] = {}
        self.pusher = Pusher(server.registry)
        self.requests = self.dropped = 0
        self._server, self._registry, self._operations = server, server.registry, server.operations
        operations, governance = server.operations, server.governance
        self.handlers: dict[type, Callable[[Connection, Any], Any]] = {
            Reply: lambda c, refusal: refusal,
            protocol.Publish: lambda c, r: operations.publish(c.caller, c.holder, c.namespace, r.instances),
            protocol.Cancel: lambda c, r: operations.cancel(c.caller, c.holder, c.namespace, r.instances),
            protocol.Persist: lambda c, r: operations.persist(c.caller, c.namespace, r.instances),
            protocol.Forget: lambda c, r: operations.forget(c.caller, c.namespace, r.instances),
            protocol.Subscribe: self._subscribe,
            protocol.Unsubscribe: lambda c, r: self._unsubscribe(c, r.service),
            protocol.Query: self._query,
            protocol.List: lambda c, r: Reply(r.id, services=operations.names(c.caller, c.namespace)),
            protocol.Drain: lambda c, r: governance.drain(
                c.caller, c.namespace, r.service, r.instance_id, r.drained
            ),
        }
        """Each returns the reply, or None or a coroutine for a plain acknowledgement."""
        server.app.router.add_get(protocol.CONNECT_PATH, self._accept)
        server.registry.bus.on(TokensChanged, self._on_tokens)
        server.registry.bus.on(StaleChanged, self._on_stale)
        server.registry.bus.on(Dismissed, self._on_dismissed)
        server.every(TICK_SECONDS, self._tick)

    async def _accept(self, request: web.Request) -> web.StreamResponse:
        caller, namespace = request[CALLER], namespace_of(request)
        caller.require("read", namespace)
        if "fresh" in request.query and self._registry.stale:
            raise RegistryUnavailableError("the server is stale")
        handshake = web.WebSocketResponse(compress=False)
        if not handshake.can_prepare(request):
            raise ValidationError(f"{protocol.CONNECT_PATH} takes a WebSocket handshake")
        link = Link.of(request)
        await handshake.prepare(request)
        if not link.closed:
            holder = Holder("connection", request.query.get("name", "")[:MAX_NAME_LENGTH], caller.address)
            identity = (request.query.get("client") or object(), caller.digest, namespace)
            link.tenant = connection = Connection(self, link, identity, caller, namespace, holder)
            self.connections.add(connection)
            if self._registry.stale:
                link.write(_health(True))
        await asyncio.Event().wait()  # aiohttp has no more to do, and cancels this when the socket closes
        return handshake

    def take_over(self, connection: Connection) -> None:
        """The client gave up on an earlier link that looks alive from here. What that held is now this one's.

        It waits for the first request: after a pause, the backlog holds handshakes that were given up on too.
        """
        if old := self._by_identity.get(connection.identity):
            self._unsubscribe_all(old)
            connection.holder, old.holder = old.holder, connection.holder
            old.link.abort()
        self._by_identity[connection.identity] = connection

    def forget(self, connection: Connection) -> None:
        self.connections.remove(connection)
        if self._by_identity.get(connection.identity) is connection:
            del self._by_identity[connection.identity]
        self._unsubscribe_all(connection)
        self._registry.release(connection.holder)

    def _subscribe(self, connection: Connection, request: protocol.Subscribe) -> None:
        self._operations.subscribe(
            connection.caller, connection.holder, connection.namespace, request.service
        )
        self.pusher.join(connection, (connection.namespace, request.service))

    def _unsubscribe(self, connection: Connection, service: str) -> None:
        self._registry.unwatch(connection.holder, connection.namespace, service)
        self.pusher.leave(connection, (connection.namespace, service))

    def _unsubscribe_all(self, connection: Connection) -> None:
        for _, service in list(connection.holder.watching):
            self._unsubscribe(connection, service)

    def _query(self, connection: Connection, request: protocol.Query) -> Reply:
        service = self._operations.query(connection.caller, connection.namespace, request.service)
        instances: Any = msgspec.Raw(service.encoded())
        return Reply(request.id, instances=instances)

    def _on_stale(self, event: StaleChanged) -> None:
        for connection in self.connections:
            connection.link.write(_health(event.stale))

    def _on_dismissed(self, event: Dismissed) -> None:
        for connection in list(self.connections):
            connection.close(protocol.CLOSE_MOVE, "the server is shutting down")

    def _on_tokens(self, event: TokensChanged) -> None:
        for connection in list(self.connections):
            if not self._server.tokens.valid(connection.caller):
                connection.close(WSCloseCode.POLICY_VIOLATION, "the token is no longer valid")

    async def _tick(self) -> None:
        for connection in list(self.connections):
            link = connection.link
            if link.silent >= DEAD_TICKS:
                logger.info(
                    "dropped %r at %s, which does not answer pings", connection.holder.name, link.address
                )
                self.dropped += 1
                link.abort()
            elif link.silent >= PING_TICKS:
                connection.ping()


def _health(stale: bool) -> bytes:
    return frame(msgspec.json.encode(protocol.Health(stale)))
