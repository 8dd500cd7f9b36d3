"""Nacos' gRPC port. A client is its TCP connection: one stream sets it up, and unary calls act for it."""

import asyncio
import contextlib
import logging
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import grpc
import msgspec

from discovery.errors import AuthError, DiscoveryError, RegistryUnavailableError, ValidationError
from discovery.model import join_address
from discovery.nacos import messages as m
from discovery.nacos.payload import STREAM_METHOD, TOKEN_HEADER, UNARY_METHOD, Envelope, pack, unpack
from discovery.protocol import MAX_MESSAGE_BYTES
from discovery.server.events import Dismissed
from discovery.server.tokens import TokensChanged

from .configs import Configs
from .connection import Connection
from .handlers import HANDLERS, Call
from .naming import Naming

if TYPE_CHECKING:
    from discovery.server.app import Server

logger = logging.getLogger("discovery.server")

# Silence is counted in ticks, so that a pause of the server is not taken for its clients'.
TICK_SECONDS = 1.0
DETECT_TICKS = 10
DEAD_TICKS = 20
SETUP_SECONDS = 10

_MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would share the port, unnoticed
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_concurrent_streams", 1000),
    ("grpc.max_connection_idle_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
)

Context = Any  # grpc.aio.ServicerContext[bytes, bytes], which cannot be subscripted in every version


class RpcDoor(grpc.GenericRpcHandler):
    def __init__(self, server: "Server", naming: Naming, configs: Configs) -> None:
        self.connections: dict[str, Connection] = {}
        self.requests = 0
        self._server, self._naming, self._configs = server, naming, configs
        self._grpc: grpc.aio.Server | None = None
        self._methods: dict[str, Any] = {
            UNARY_METHOD: grpc.unary_unary_rpc_method_handler(self._unary),
            STREAM_METHOD: grpc.stream_stream_rpc_method_handler(self._stream),
        }
        server.registry.bus.on(Dismissed, self._on_dismissed)
        server.registry.bus.on(TokensChanged, self._on_tokens)
        server.every(TICK_SECONDS, self._tick)

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        return self._methods.get(details.method)

    async def listen(self, port: int) -> None:
        if self._grpc:
            return
        options, server = self._server.options, grpc.aio.server(handlers=[self], options=_OPTIONS)
        address = join_address(options.host, port)
        try:
            if options.tls_cert:
                pair = (options.tls_key or options.tls_cert).read_bytes(), options.tls_cert.read_bytes()
                roots = options.tls_client_ca.read_bytes() if options.tls_client_ca else None
                server.add_secure_port(address, grpc.ssl_server_credentials([pair], roots, bool(roots)))
            else:
                server.add_insecure_port(address)
        except RuntimeError:  # grpcio does not say why
            raise OSError("the port is taken or not allowed, or gRPC cannot use the TLS key") from None
        self._grpc = server
        await server.start()

    async def stop(self) -> None:
        """Clients were told to move. They get a moment in which to do it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                for connection in list(self.connections.values()):
                    await connection.closed.wait()
        if self._grpc:
            await self._grpc.stop(None)

    # Unary calls

    async def _unary(self, data: bytes, context: Context) -> bytes:
        self.requests += 1
        try:
            return await self._answer(unpack(data), context.peer())
        except _MALFORMED as error:
            return _refusal(m.Code.UNPARSABLE, error)
        except ValidationError as error:
            return _refusal(m.Code.BAD_PARAMETER, error)
        except DiscoveryError as error:
            return _refusal(
                m.Code.THROTTLED if isinstance(error, RegistryUnavailableError) else m.Code.FAILED, error
            )
        except Exception:
            logger.exception("a Nacos request failed")
            return _refusal(m.Code.FAILED, "the server failed; its log has the details")

    async def _answer(self, envelope: Envelope, peer: str) -> bytes:
        if refusal := self._server.registry.refusal:
            return _refusal(m.Code.STARTING, f"the server is {refusal}")
        if envelope.type == "ServerCheckRequest":
            return pack(m.ServerCheckResponse(connection_id=peer, support_ability_negotiation=True))
        handler = HANDLERS.get(envelope.type)
        if not handler and envelope.type != "HealthCheckRequest":
            return _refusal(m.Code.NO_HANDLER, f"there is no handler for {envelope.type!r:.80}")
        if not (connection := self.connections.get(peer)):
            return _refusal(m.Code.UNREGISTERED, "the connection is not set up")
        connection.silent = 0
        if not handler:
            return pack(m.HealthCheckResponse())
        request = handler.decode(envelope.body)
        try:
            caller = self._server.tokens.authenticate(
                envelope.headers.get(TOKEN_HEADER), connection.holder.address
            )
            connection.callers.add(caller)
            call = Call(self._server, self._naming, self._configs, connection, caller)
            response = await handler.handle(call, request)
        except AuthError as error:
            # Under the usual type, as Nacos has it: an ErrorResponse makes clients doubt the connection.
            return pack(m.Response.failure(m.Code.DENIED, str(error)), name=handler.response_name)
        response.request_id = request.request_id or ""
        return pack(response)

    # The stream

    async def _stream(self, requests: object, context: Context) -> None:
        peer: str = context.peer()
        address = unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
        operations = self._server.operations
        try:
            operations.check_ready()
            operations.connect(address)
        except DiscoveryError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        try:
            async with asyncio.timeout(SETUP_SECONDS):
                envelope = unpack(await context.read() or b"")
            if envelope.type != "ConnectionSetupRequest" or peer in self.connections:
                raise msgspec.DecodeError
            setup = msgspec.json.decode(envelope.body, type=m.ConnectionSetupRequest)
        except (*_MALFORMED, TimeoutError):
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, "a connection has one stream, which sets it up"
            )
        else:
            await self._converse(context, peer, Connection(address, setup), setup)
        finally:
            operations.disconnect(address)

    async def _converse(
        self, context: Context, peer: str, connection: Connection, setup: m.ConnectionSetupRequest
    ) -> None:
        async def hear() -> None:
            while await context.read() is not grpc.aio.EOF:
                connection.silent = 0

        def end(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                logger.debug("the Nacos connection %s ended: %r", peer, task.exception())
            connection.closed.set()

        self.connections[peer] = connection
        if setup.ability_table is not None:
            connection.push("setup", lambda: m.SetupAckRequest(ability_table={m.PERSISTENT_BY_GRPC: True}))
        tasks = asyncio.create_task(hear()), asyncio.create_task(connection.send_pushes(context.write))
        try:
            for task in tasks:
                task.add_done_callback(end)
            await connection.closed.wait()
        finally:
            for task in tasks:
                task.cancel()
            del self.connections[peer]
            for key, listener in connection.configs.items():
                self._configs.unlisten(key, listener)
            self._naming.release(connection)

    def _on_dismissed(self, event: Dismissed) -> None:
        for connection in self.connections.values():
            connection.push("reset", m.ConnectResetRequest)

    def _on_tokens(self, event: TokensChanged) -> None:
        for connection in self.connections.values():
            if not all(map(self._server.tokens.valid, connection.callers)):
                connection.closed.set()

    async def _tick(self) -> None:
        for connection in self.connections.values():
            connection.silent += 1
            if connection.silent == DETECT_TICKS:
                connection.push("detect", m.ClientDetectionRequest)
            elif connection.silent == DEAD_TICKS:
                holder = connection.holder
                logger.info("dropped the Nacos client %r at %s, which is silent", holder.name, holder.address)
                connection.closed.set()


def _refusal(code: m.Code, why: object) -> bytes:
    return pack(m.ErrorResponse.failure(code, str(why)[:1000]))
