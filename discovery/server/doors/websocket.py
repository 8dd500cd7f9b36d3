"""The native protocol's door. It holds the connections, and each connection holds its instances."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from discovery import protocol
from discovery.errors import DiscoveryError, RegistryUnavailableError, ValidationError
from discovery.model import MAX_NAME_LENGTH
from discovery.protocol import MAX_BUNDLE, MAX_BUNDLE_BYTES, LimitError, Problem, Reply
from discovery.server.access import Caller
from discovery.server.doors.guard import CALLER, namespace_of
from discovery.server.doors.link import Link
from discovery.server.doors.push import Pusher, frame
from discovery.server.events import StaleChanged
from discovery.server.state import Holder, ServiceKey, json_list
from discovery.server.tokens import TokensChanged

if TYPE_CHECKING:
    from discovery.server.app import Server

logger = logging.getLogger("discovery.server")

# Silence is counted in ticks, so that a pause of the server is not taken for its clients'.
TICK_SECONDS = 1.0
PING_TICKS = 3
DEAD_TICKS = 8

_DATA = (WSMsgType.TEXT, WSMsgType.BINARY)
_PING = b"\x89\x00"
_MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)

_encode = msgspec.json.Encoder().encode
_decode_one = msgspec.json.Decoder(protocol.AnyRequest).decode
_decode_bundle = msgspec.json.Decoder(list[protocol.AnyRequest]).decode


class Connection:
    __slots__ = ("behind", "caller", "holder", "link", "namespace", "replies", "socket")

    def __init__(
        self, link: Link, socket: web.WebSocketResponse, caller: Caller, namespace: str, holder: Holder
    ) -> None:
        self.link, self.socket, self.caller, self.namespace, self.holder = (
            link,
            socket,
            caller,
            namespace,
            holder,
        )
        self.replies: list[bytes] = []
        self.behind: set[ServiceKey] = set()
        """Subscriptions whose pushes were skipped while its buffer was full."""

    def send_replies(self) -> None:
        if (replies := self.replies) and not self.behind:
            self.replies = []
            self.link.write(frame(replies[0] if len(replies) == 1 else json_list(replies)))


class WebSocketDoor:
    def __init__(self, server: "Server") -> None:
        self.connections: dict[object, Connection] = {}
        self.pusher = Pusher(server.registry)
        self.requests = self.dropped = 0
        self._server, self._operations = server, server.operations
        # A handler returns the reply, None for a plain acknowledgement, or a coroutine.
        self._handlers: dict[type, Callable[[Connection, Any], Any]] = {
            Reply: lambda c, refusal: refusal,
            protocol.Publish: lambda c, r: self._operations.publish(
                c.caller, c.holder, c.namespace, r.instances
            ),
            protocol.Cancel: lambda c, r: self._operations.cancel(
                c.caller, c.holder, c.namespace, r.instances
            ),
            protocol.Persist: lambda c, r: self._operations.persist(c.caller, c.namespace, r.instances),
            protocol.Forget: lambda c, r: self._operations.forget(c.caller, c.namespace, r.instances),
            protocol.Subscribe: self._subscribe,
            protocol.Unsubscribe: self._unsubscribe,
            protocol.Query: self._query,
            protocol.List: lambda c, r: Reply(r.id, services=self._operations.names(c.caller, c.namespace)),
            protocol.Drain: lambda c, r: server.governance.drain(
                c.caller, c.namespace, r.service, r.instance_id, r.drained
            ),
        }
        server.app.router.add_get(protocol.CONNECT_PATH, self._serve)
        server.registry.bus.on(TokensChanged, self._on_tokens)
        server.registry.bus.on(StaleChanged, self._on_stale)
        server.every(TICK_SECONDS, self._tick)

    async def dismiss(self) -> None:
        """Send every client to another server, or to this one's successor."""
        closing = [each.socket.close(code=protocol.CLOSE_MOVE) for each in self.connections.values()]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*closing, return_exceptions=True), 1)

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        caller, namespace = request[CALLER], namespace_of(request)
        caller.require("read", namespace)
        socket = web.WebSocketResponse(compress=False, max_msg_size=protocol.MAX_MESSAGE_BYTES)
        if not socket.can_prepare(request):
            raise ValidationError(f"{protocol.CONNECT_PATH} takes a WebSocket handshake")
        if "fresh" in request.query and self._server.registry.stale:
            raise RegistryUnavailableError("the server is stale")
        link = Link.of(request)
        await socket.prepare(request)
        holder = Holder("connection", request.query.get("name", "")[:MAX_NAME_LENGTH], caller.address)
        identity = (request.query.get("client") or object(), caller.digest, namespace)
        if old := self.connections.get(identity):
            # The client gave up on a link that looks alive from here. What that one held is now this one's.
            self._stop_pushing(old)
            old.link.abort()
            holder, old.holder = old.holder, holder
        connection = self.connections[identity] = Connection(link, socket, caller, namespace, holder)
        link.on_room = lambda: self._catch_up(connection)
        if self._server.registry.stale:
            link.write(frame(_encode(protocol.Health(stale=True))))
        try:
            await self._converse(connection)
        finally:
            link.on_room = None
            self._stop_pushing(connection)
            if self.connections.get(identity) is connection:
                del self.connections[identity]
            self._server.registry.release(connection.holder)
        return socket

    async def _converse(self, connection: Connection) -> None:
        link, receive = connection.link, connection.socket.receive
        while (message := await receive()).type in _DATA:
            for request in _parse(message.data):
                if link.closed:
                    return
                self.requests += 1
                try:
                    if isinstance(
                        outcome := self._handlers[type(request)](connection, request), CoroutineType
                    ):
                        await outcome
                        outcome = None
                except DiscoveryError as error:
                    outcome = Reply(request.id, Problem.of(error))
                except Exception:
                    logger.exception("a %s request failed", type(request).__name__)
                    outcome = Reply(request.id, Problem("internal", "the server failed; see its log"))
                connection.replies.append(_encode(outcome or Reply(request.id)))
                if outcome and not outcome.error:  # a list, which may be long
                    await self._make_room(connection)
            self.pusher.reply(connection)
            if link.full:
                await link.room()

    async def _make_room(self, connection: Connection) -> None:
        """A client that does not read its replies is not read from either."""
        self.pusher.reply(connection)
        while connection.replies and not connection.link.closed:
            await connection.link.room()
            await asyncio.sleep(0.001)
        await connection.link.room()

    def _subscribe(self, connection: Connection, request: protocol.Subscribe) -> None:
        self._operations.subscribe(
            connection.caller, connection.holder, connection.namespace, request.service
        )
        self.pusher.join(connection, (connection.namespace, request.service))

    def _unsubscribe(self, connection: Connection, request: protocol.Unsubscribe) -> None:
        self._server.registry.unwatch(connection.holder, connection.namespace, request.service)
        self.pusher.leave(connection, (connection.namespace, request.service))

    def _query(self, connection: Connection, request: protocol.Query) -> Reply:
        service = self._operations.query(connection.caller, connection.namespace, request.service)
        instances: Any = msgspec.Raw(service.encoded(everything=True))
        return Reply(request.id, instances=instances)

    def _stop_pushing(self, connection: Connection) -> None:
        for key in list(connection.holder.watching):
            self.pusher.leave(connection, key)
            self._server.registry.unwatch(connection.holder, *key)

    def _catch_up(self, connection: Connection) -> None:
        while connection.behind:
            self.pusher.join(connection, connection.behind.pop())
        self.pusher.reply(connection)

    def _on_stale(self, event: StaleChanged) -> None:
        data = frame(_encode(protocol.Health(event.stale)))
        for connection in self.connections.values():
            connection.link.write(data)

    def _on_tokens(self, event: TokensChanged) -> None:
        for connection in self.connections.values():
            if not self._server.tokens.valid(connection.caller):
                connection.link.write(b"\x88\x02" + WSCloseCode.POLICY_VIOLATION.to_bytes(2))
                connection.link.close()

    async def _tick(self) -> None:
        for connection in self.connections.values():
            link = connection.link
            if link.silent >= DEAD_TICKS:
                logger.info(
                    "dropped %r at %s, which does not answer pings", connection.holder.name, link.address
                )
                self.dropped += 1
                link.abort()
            elif link.silent >= PING_TICKS:
                link.write(_PING)


class _Identified(msgspec.Struct):
    id: int


def _parse(text: str | bytes) -> list[Any]:
    """The message's requests, with a ready reply in place of each that is malformed."""
    if text[:64].lstrip()[:1] not in ("[", b"["):
        return [_parse_one(text)]
    try:
        if len(text) > MAX_BUNDLE_BYTES:
            raise LimitError(f"an array of requests has at most {MAX_BUNDLE_BYTES} bytes")
        requests: list[Any]
        try:
            requests = _decode_bundle(text)
        except msgspec.ValidationError:
            requests = msgspec.json.decode(text, type=list[msgspec.Raw])
        if len(requests) > MAX_BUNDLE:
            raise LimitError(f"an array has at most {MAX_BUNDLE} requests")
    except LimitError as error:
        return [Reply(None, Problem.of(error))]
    except _MALFORMED as error:
        return [_refusal(None, error)]
    return list(map(_parse_one, requests)) if requests and type(requests[0]) is msgspec.Raw else requests


def _parse_one(text: str | bytes | msgspec.Raw) -> Any:
    try:
        return _decode_one(text)
    except _MALFORMED as error:
        with contextlib.suppress(*_MALFORMED):
            return _refusal(msgspec.json.decode(text, type=_Identified).id, error)
        return _refusal(None, error)


def _refusal(request_id: int | None, error: Exception) -> Reply:
    return Reply(request_id, Problem("invalid", str(error)[:1000]))
