"""Call services by name with aiohttp: `aiohttp.ClientSession(middlewares=[LoadBalancingMiddleware()])`."""

import asyncio
import contextvars
from typing import Any
from urllib.parse import SplitResult
from urllib.request import getproxies

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, hdrs
from multidict import CIMultiDict, CIMultiDictProxy
from urllib3.util import wait_for_read
from yarl import URL

from discovery import Discovery, DiscoveryError, get_default
from discovery.balancing.call import Call
from discovery.balancing.events import Outcome
from discovery.offloading import off_loop
from discovery.probing import scout
from discovery.tracing import instrumented, name_peer

from ._calling import (
    OUTSIDE,
    REDIRECTS,
    Hop,
    Tripwire,
    Wire,
    arm,
    as_client_error,
    check_hop,
    follow,
    from_environment,
    pinned_by,
    scheme_for,
)

__all__ = ["LoadBalancingMiddleware"]

_NETWORK_ERRORS = (
    aiohttp.ClientConnectionError,
    aiohttp.ClientPayloadError,
    aiohttp.ClientResponseError,
    OSError,
)
_RESENT_BY_AIOHTTP = frozenset(("GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"))

# aiohttp builds a new request for each redirect and for its own retry. They share only their list of traces.
_earlier: contextvars.ContextVar[tuple[object, Hop | BaseException] | None]
_earlier = contextvars.ContextVar("earlier", default=None)


class LoadBalancingMiddleware:
    """Makes a host such as `orders` a service. Put it last. `response.instance` tells who answered.

    Given no `Discovery`, it uses the process's default one.
    """

    def __init__(self, discovery: Discovery | None = None) -> None:
        self.discovery = discovery

    async def __call__(self, request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
        url = request.url
        host = url.raw_host or ""
        discovery = (self.discovery or get_default()) if url.explicit_port is None else None
        if not (discovery and discovery.balancer.is_service_host(host)):
            response = await handler(request)
            if response.status in REDIRECTS:
                _earlier.set((request._traces, OUTSIDE))
            return response

        balancer, headers, body = discovery.balancer, request.headers, request.body
        hop = _hop_to(request)
        size = 0 if isinstance(body, bytes) else body.size if isinstance(body, aiohttp.BytesPayload) else None
        try:
            if hop:
                check_hop(hop, host)
            service = balancer.ready_service_at(host) or await balancer.aservice_at(host)
            call = Call(service, request.method, headers.get, size, None, hop and pinned_by(hop, service))
        except DiscoveryError as error:
            raise as_client_error(aiohttp.ClientConnectionError, error) from error
        if hop and hop.service and hop.service.name != service.name:
            headers.popall(hdrs.AUTHORIZATION, None)  # aiohttp adds the session's own again
        if request.proxy and not discovery.settings.trust_env and _proxied_by_environment(request):
            request.update_proxy(None, None, None)
        _wire_up(request.session.connector)

        default_host = url.host_port_subcomponent
        own_tls_name = request.server_hostname
        names_instance = headers.get(hdrs.HOST) is default_host  # a caller's equal text is another object
        try:
            while True:
                instance = call.begin()
                address = instance.address
                parts = scheme_for(url.scheme, instance), address, url.raw_path, url.raw_query_string, ""
                request.url = URL(SplitResult(*parts), encoded=True)
                if service.settings.tls_name and not own_tls_name:
                    request.server_hostname = service.settings.tls_name if request.is_ssl() else None
                if names_instance:
                    headers[hdrs.HOST] = address
                if request._traces and instrumented():
                    name_peer(service.name)
                if isinstance(result := await _attempt(call, request, handler), ClientResponse):
                    break
                await _trace_retry(request, result)
                if call.candidates:
                    await off_loop(scout, call, balancer.scheduler)
        finally:
            request.url = url  # an outer middleware may send it again
            if names_instance and default_host:
                headers[hdrs.HOST] = default_host
        result.instance = instance  # type: ignore[attr-defined]
        if result.status in REDIRECTS:
            _note_redirect(call, request, result)
        return result


async def _attempt(
    call: Call, request: ClientRequest, handler: ClientHandlerType
) -> ClientResponse | BaseException:
    """Returns the failure if the call goes on, and raises it if not."""
    wire = Wire(call.connect_timeout(None), call.silence_limit())
    request._wire = wire  # type: ignore[attr-defined]
    response = None
    try:
        if limit := call.read_timeout(None):
            async with asyncio.timeout(limit):
                response = await handler(request)
        else:
            response = await handler(request)
        if not response.content.is_eof():
            if call.repeatable and response.content_length and response.status != 101:
                await _await_body(response)
            wire.disarm()
    except BaseException as error:
        if response:
            response.close()
        if call.failed(error, _outcome(error, wire), final=_out_of_time(request, error)):
            return error
        if request.method in _RESENT_BY_AIOHTTP and isinstance(error, _NETWORK_ERRORS):
            _earlier.set((request._traces, error))
        raise
    if not call.answered(response.status):
        return response
    response.release()
    return aiohttp.ClientResponseError(response.request_info, (), status=response.status)


async def _await_body(response: ClientResponse) -> None:
    """Wait for the body to start, so that a crash just after the headers is retried too."""
    content = response.content
    if error := content.exception():
        raise error
    if not content.total_bytes:
        await content._wait("read")


def _outcome(error: BaseException, wire: Wire) -> Outcome:
    if not isinstance(error, _NETWORK_ERRORS) or isinstance(error, aiohttp.ClientProxyConnectionError):
        return Outcome.ABANDONED
    if wire.sent:
        return Outcome.BROKEN
    return Outcome.UNREACHABLE if wire.connecting else Outcome.ABANDONED  # as when the pool is full


def _out_of_time(request: ClientRequest, error: BaseException) -> bool:
    """Whether the caller's `total` or `sock_read` timeout has passed."""
    try:
        request._timer.assert_timeout()
    except TimeoutError:
        return True
    return isinstance(error, aiohttp.SocketTimeoutError)


def _hop_to(request: ClientRequest) -> Hop | None:
    if not (earlier := _earlier.get()):
        return None
    _earlier.set(None)
    if earlier[0] is not request._traces:
        return None
    if isinstance(earlier[1], BaseException):
        raise earlier[1]  # aiohttp's own retry would go past `retries` and the budget
    return earlier[1]


def _note_redirect(call: Call, request: ClientRequest, response: ClientResponse) -> None:
    hop, location = follow(call.service, str(request.url), response.headers.get(hdrs.LOCATION, ""))
    if hop.member:
        headers = CIMultiDict(response.headers)
        headers[hdrs.LOCATION] = location
        response._headers = response._cache["headers"] = CIMultiDictProxy(headers)
    _earlier.set((request._traces, hop))


def _proxied_by_environment(request: ClientRequest) -> bool:
    return request.session.trust_env and from_environment(str(request.proxy), getproxies())


async def _trace_retry(request: ClientRequest, error: BaseException) -> None:
    """Tracing sees each attempt as a request of its own."""
    for trace in reversed(request._traces):
        await trace.send_request_exception(request.method, request.original_url, request.headers, error)
    for trace in request._traces:
        await trace.send_request_start(request.method, request.original_url, request.headers)


def _wire_up(connector: Any) -> None:
    """A middleware can neither set a connect timeout nor see the connection. The connector can."""
    if hasattr(connector, "_wired"):
        return
    connector._wired = True
    connect, create = connector.connect, connector._create_connection

    async def wired_create(request: ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout) -> Any:
        if wire := getattr(request, "_wire", None):
            wire.connecting = True
            limits = wire.connect_timeout, timeout.sock_connect, timeout.total and timeout.total / 2
            timeout = aiohttp.ClientTimeout(sock_connect=min(filter(None, limits)))
        return await create(request, traces, timeout)

    async def wired_connect(request: ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout) -> Any:
        wire = getattr(request, "_wire", None)
        while True:
            connection = await connect(request, traces, timeout)
            protocol = connection.protocol
            if not (tripwire := getattr(protocol, "_tripwire", None)):
                if not (wire and connection.transport):
                    return connection
                tripwire = protocol._tripwire = Tripwire(connection.transport.get_extra_info("socket"))
            elif wire and _closed_by_peer(connection):
                connection.close()
                continue
            arm(tripwire, wire)
            return connection

    connector.connect, connector._create_connection = wired_connect, wired_create


def _closed_by_peer(connection: Any) -> bool:
    """The loop may have been too busy to notice, and once a POST is written it cannot be sent again."""
    connected = connection.transport and connection.transport.get_extra_info("socket")
    return not connected or connected.fileno() < 0 or wait_for_read(connected, timeout=0)
