"""Balancing for httpx and for httpx2, which have the same shape. Each module binds these to its library."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import anyio.to_thread

from discovery import Discovery, DiscoveryError, get_default
from discovery.balancing.call import Call
from discovery.balancing.events import Outcome
from discovery.balancing.service import Service
from discovery.probing import scout
from discovery.tracing import instrumented, name_peer

from ._calling import (
    OUTSIDE,
    REDIRECTS,
    Hop,
    Wire,
    as_client_error,
    check_hop,
    current_wire,
    follow,
    pinned_by,
    pooled,
    scheme_for,
)
from ._httpcore import expire_closed, forget_connections, watch, wire_up

# Request extensions. The libraries copy them to the request that follows a redirect.
_HOP = "discovery.hop"
_BUFFERED = "discovery.buffered"

_NO_TIMEOUTS: Mapping[str, float | None] = {}


def default_limits(library: Any) -> Any:
    """With the libraries' 20 idle connections, round robin over 21 instances would reuse none."""
    return library.Limits(max_connections=100, max_keepalive_connections=100)


class _Transport:
    library: Any
    default_inner: ClassVar[Any]

    def __init__(self, discovery: Discovery | None = None, transport: Any = None) -> None:
        self.discovery = discovery
        self._inner = transport or self.default_inner(limits=default_limits(self.library))
        self._direct = self._inner
        """What calls to instances take instead, when the inner transport is a proxy from the environment."""
        wire_up(self._inner)
        pooled.add(self)

    def drop_pools(self) -> None:
        forget_connections(self._inner)

    def _discovery_for(self, request: Any) -> Discovery | None:
        url = request.url._uri_reference
        if url.port is None:
            discovery = self.discovery or get_default()
            if discovery.balancer.is_service_host(url.host):
                return discovery
        return None

    def _client_error(self, error: DiscoveryError) -> Exception:
        return as_client_error(self.library.ConnectError, error)


class _Exchange:
    """A call's request, rewritten for each attempt, and what is made of the answers."""

    __slots__ = ("_headers", "_length", "_library", "_request", "_timeouts", "call", "wire")

    def __init__(self, library: Any, request: Any, service: Service, hop: Hop | None) -> None:
        # Here and in `begin`, the libraries' public accessors would cost several times all the balancing.
        self._headers = {name: value for _, name, value in request.headers._list}
        self._library, self._request, self._length = library, request, 0
        self._timeouts = timeouts = request.extensions.get("timeout", _NO_TIMEOUTS)
        size = len(request.stream._stream) if type(request.stream) is library.ByteStream else None
        limit = None if (read := timeouts.get("read")) is None else max(read, timeouts.get("connect") or 0)
        self.call = Call(service, request.method, self._header, size, limit, pinned_by(hop, service))

    def _header(self, name: str) -> str | None:
        value = self._headers.get(name.lower().encode())
        return None if value is None else value.decode("latin-1")

    def begin(self, transport: Any) -> Any:
        call, request, library = self.call, self._request, self._library
        instance = call.begin()
        connect = call.connect_timeout(self._timeouts.get("connect"))
        self.wire = Wire(connect, call.silence_limit())
        routed = object.__new__(type(request))
        routed.__dict__.update(request.__dict__)
        url = request.url._uri_reference
        routed.url = object.__new__(library.URL)
        scheme = scheme_for(url.scheme, instance)
        routed.url._uri_reference = type(url)(scheme, url[1], instance.host, instance.port, *url[4:])
        routed.headers = library.Headers.__new__(library.Headers)
        routed.headers._list = headers = request.headers._list.copy()
        routed.headers._encoding = None
        # The library puts its own Host first, and a caller's after the default headers.
        if headers and headers[0][1:] == (b"host", url.host.encode()):
            headers[0] = b"Host", b"host", instance.address.encode()
        timeouts = {
            **self._timeouts,
            "connect": connect,
            "read": call.read_timeout(self._timeouts.get("read")),
        }
        routed.extensions = {**request.extensions, "timeout": timeouts}
        if call.service.settings.tls_name:
            routed.extensions.setdefault("sni_hostname", call.service.settings.tls_name)
        if instrumented():
            name_peer(call.service.name)
            routed.extensions["trace"] = transport.tracer(call.service.name, request.extensions.get("trace"))
        return routed

    def read_ahead(self, response: Any) -> float:
        """How many bytes of the body to wait for, so that a crash just after the headers is retried too.

        A transport is not told whether the caller streams. Unless the client class says so, it waits only for
        the start of a body of known length.
        """
        if stream := response.extensions.get("network_stream"):
            watch(stream, response, self.wire)
        if not self.call.repeatable or type(response.stream) is self._library.ByteStream:
            return 0
        self._length = _length(response)
        if (buffered := self._request.extensions.get(_BUFFERED)) is not None:
            return float("inf") if buffered else 0
        return 1 if self._length else 0

    def failed(self, error: BaseException) -> bool:
        library = self._library
        if isinstance(error, library.ConnectError | library.ConnectTimeout):
            outcome = Outcome.UNREACHABLE
        elif isinstance(error, library.PoolTimeout):
            outcome = Outcome.ABANDONED
        elif isinstance(error, library.NetworkError | library.TimeoutException | library.RemoteProtocolError):
            outcome = Outcome.BROKEN
        else:
            outcome = Outcome.ABANDONED
        return self.call.failed(error, outcome)

    def answered(self, response: Any, received: int) -> bool:
        call = self.call
        response.instance = call.member.instance
        if call.answered(response.status_code):
            return True
        if self.wire.silence_limit and not 0 < self._length <= received:
            self.wire.disarm()
        if response.status_code in REDIRECTS and "Location" in response.headers:
            hop, location = follow(call.service, str(self._request.url), response.headers["Location"])
            if hop.member:
                response.headers["Location"] = location
            _note_hop(self._request, hop)
        return False


class _Resumed:
    """A body of which the start has been read already."""

    def __init__(self, stream: Any, head: list[bytes], rest: Any) -> None:
        self._stream, self._head, self._rest = stream, head, rest

    def __iter__(self) -> Iterator[bytes]:
        yield from self._head
        yield from self._rest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._head:
            yield chunk
        async for chunk in self._rest:
            yield chunk

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()


@functools.cache
def _resumed(base: type) -> type:
    return type("ResumedStream", (_Resumed, base), {})


class SyncTransport(_Transport):
    def handle_request(self, request: Any) -> Any:
        if not (discovery := self._discovery_for(request)):
            return _from_outside(request, self._inner.handle_request(request))
        try:
            host, hop = _target(request)
            exchange = _Exchange(self.library, request, discovery.balancer.service_at(host), hop)
        except DiscoveryError as error:
            raise self._client_error(error) from error
        inner = self._inner if discovery.settings.trust_env else self._direct
        while True:
            if exchange.call.candidates:
                scout(exchange.call, discovery.balancer.scheduler)
            expire_closed(inner)
            routed, received = exchange.begin(self), 0
            token = current_wire.set(exchange.wire)
            try:
                response = inner.handle_request(routed)
                if wanted := exchange.read_ahead(response):
                    head, rest = [], iter(response.stream)
                    for chunk in rest:
                        head.append(chunk)
                        if (received := received + len(chunk)) >= wanted:
                            break
                    response.stream = _resumed(self.library.SyncByteStream)(response.stream, head, rest)
            except BaseException as error:
                if exchange.failed(error):
                    continue
                raise
            finally:
                current_wire.reset(token)
            if not exchange.answered(response, received):
                return response
            response.close()

    def __enter__(self) -> Self:
        self._inner.__enter__()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._inner.__exit__(*exc_info)

    def close(self) -> None:
        self._inner.close()

    @staticmethod
    def tracer(service_id: str, own: Callable[..., Any] | None) -> Callable[..., Any]:
        """The inner transport calls this inside the attempt's span."""

        def trace(event: str, info: Any) -> Any:
            name_peer(service_id)
            return own(event, info) if own else None

        return trace


class AsyncTransport(_Transport):
    async def handle_async_request(self, request: Any) -> Any:
        if not (discovery := self._discovery_for(request)):
            return _from_outside(request, await self._inner.handle_async_request(request))
        balancer = discovery.balancer
        try:
            host, hop = _target(request)
            service = balancer.ready_service_at(host) or await _off_loop(balancer.service_at, host)
            exchange = _Exchange(self.library, request, service, hop)
        except DiscoveryError as error:
            raise self._client_error(error) from error
        inner = self._inner if discovery.settings.trust_env else self._direct
        while True:
            if exchange.call.candidates:
                await _off_loop(scout, exchange.call, balancer.scheduler)
            expire_closed(inner)
            routed, received = exchange.begin(self), 0
            token = current_wire.set(exchange.wire)
            try:
                response = await inner.handle_async_request(routed)
                if wanted := exchange.read_ahead(response):
                    head, rest = [], aiter(response.stream)
                    async for chunk in rest:
                        head.append(chunk)
                        if (received := received + len(chunk)) >= wanted:
                            break
                    response.stream = _resumed(self.library.AsyncByteStream)(response.stream, head, rest)
            except BaseException as error:
                if exchange.failed(error):
                    continue
                raise
            finally:
                current_wire.reset(token)
            if not exchange.answered(response, received):
                return response
            await response.aclose()

    async def __aenter__(self) -> Self:
        await self._inner.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._inner.__aexit__(*exc_info)

    async def aclose(self) -> None:
        await self._inner.aclose()

    @staticmethod
    def tracer(service_id: str, own: Callable[..., Any] | None) -> Callable[..., Any]:
        async def trace(event: str, info: Any) -> None:
            if inspect.isawaitable(result := SyncTransport.tracer(service_id, own)(event, info)):
                await result

        return trace


class Client:
    """Goes before the library's client class, and puts balancing in front of each of its transports."""

    transport_class: ClassVar[Any]
    _transport: Any
    _mounts: Any

    def __init__(self, discovery: Discovery | None = None, **options: Any) -> None:
        super().__init__(**{"limits": default_limits(self.transport_class.library)} | options)
        direct = self._transport
        self._transport = self.transport_class(discovery, direct)
        asked = options.get("mounts") or ()
        for pattern, mount in self._mounts.items():
            if mount:
                self._mounts[pattern] = balanced = self.transport_class(discovery, mount)
                if not (options.get("proxy") or pattern.pattern in asked):
                    balanced._direct = direct

    def send(self, request: Any, **options: Any) -> Any:
        request.extensions = {**request.extensions, _BUFFERED: not options.get("stream")}
        return super().send(request, **options)  # type: ignore[misc]


async def _off_loop(function: Callable[..., Any], *arguments: Any) -> Any:
    """Through anyio, since these libraries run under trio too."""
    return await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True)


def _target(request: Any) -> tuple[str, Hop | None]:
    host = request.url._uri_reference.host
    source, hop = request.extensions.get(_HOP, (None, None))
    if source is request.url:
        return host, None  # the request that was redirected is being sent again
    check_hop(hop, host)
    return host, hop


def _note_hop(request: Any, hop: Hop) -> None:
    request.extensions = {**request.extensions, _HOP: (request.url, hop)}


def _from_outside(request: Any, response: Any) -> Any:
    if response.status_code in REDIRECTS:
        _note_hop(request, OUTSIDE)
    return response


def _length(response: Any) -> int:
    for _, name, value in response.headers._list:
        if name == b"content-length" and value.isdigit():
            return int(value)
    return 0
