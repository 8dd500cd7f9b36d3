"""Call services by name with requests: `LoadBalancedSession().get("http://orders/items/7")`."""

import os
import re
import socket
import sys
from contextvars import ContextVar
from types import FrameType
from typing import Any
from urllib.request import getproxies

import requests
import urllib3
from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPConnection, HTTPSConnection

from discovery import Discovery, DiscoveryError, get_default
from discovery.balancing.call import Call
from discovery.balancing.events import Outcome
from discovery.probing import scout
from discovery.tracing import instrumented, name_peer

from ._calling import (
    OUTSIDE,
    Hop,
    Tripwire,
    Wire,
    arm,
    as_client_error,
    check_hop,
    current_wire,
    follow,
    from_environment,
    pinned_by,
    pooled,
    scheme_for,
)

__all__ = ["LoadBalancedAdapter", "LoadBalancedSession"]

POOLS = 256
"""Instances that keep their connections. With requests' 10, round robin over 11 would reuse none."""

_WITHOUT_PORT = re.compile(r"(https?)://(?:[^/?#\\]*@)?([^/?#:@\\]+)(?=[/?#]|\Z)", re.IGNORECASE).match
_NETWORK_ERRORS = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)

# The request that a `LoadBalancedSession` is sending, and where the adapter leaves a call that is to go on.
_sending: ContextVar[tuple[PreparedRequest | None, list[Call]]] = ContextVar("sending", default=(None, []))


class LoadBalancedAdapter(HTTPAdapter):
    """Mount it on any session. It takes `HTTPAdapter`'s options, and sends other URLs as that does."""

    discovery: Discovery | None = None

    def __init__(self, discovery: Discovery | None = None, **options: Any) -> None:
        self.discovery = discovery
        options.setdefault("pool_connections", POOLS)
        super().__init__(**options)

    def send(
        self,
        request: PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> Response:
        options = {"stream": stream, "timeout": timeout, "verify": verify, "cert": cert, "proxies": proxies}
        if not (target := _service_in(request.url, self.discovery)):
            return super().send(request, **options)
        discovery, url = target
        owner, unfinished = _sending.get()
        resumed = owner is request and unfinished
        call = unfinished.pop() if resumed else _start(discovery, request, url[2].lower(), timeout)
        if proxies and not discovery.settings.trust_env:
            environment = getproxies()
            options["proxies"] = {
                k: v for k, v in proxies.items() if v and not from_environment(v, environment)
            }
        if instrumented():
            name_peer(call.service.name)
        while True:
            if call.candidates:
                scout(call, discovery.balancer.scheduler)
            result = self._attempt(call, request, url, options)
            if isinstance(result, Response):
                return result
            if owner is request:
                unfinished.append(call)
                raise result

    def _attempt(
        self, call: Call, request: PreparedRequest, url: re.Match[str], options: dict[str, Any]
    ) -> Response | BaseException:
        """Returns the failure if the call goes on, and raises it if not."""
        connect, read = _timeouts(options["timeout"])
        instance = call.begin()
        wire = Wire(call.connect_timeout(connect), call.silence_limit())
        token = current_wire.set(wire)
        try:
            origin = f"{scheme_for(url[1].lower(), instance)}://{instance.address}"
            routed = _Routed(request, origin + url.string[url.end() :], call.service.settings.tls_name)
            if "Proxy-Authorization" in request.headers and not requests.utils.select_proxy(
                origin, options["proxies"]
            ):
                routed.headers = request.headers.copy()
                del routed.headers["Proxy-Authorization"]
            if (shorter := call.read_timeout(read)) != read:
                options = options | {"timeout": (connect, shorter)}
            response = super().send(routed, **options)
            if options["stream"]:
                wire.disarm()
            elif not response.is_redirect:
                _ = response.content  # here, so that a crash in mid-body is retried too
        except BaseException as error:
            if isinstance(error, requests.RequestException):
                error.request = request
            if call.failed(error, _outcome(error, wire)):
                return error
            raise
        finally:
            current_wire.reset(token)
        vars(response)["instance"] = instance
        if call.answered(response.status_code):
            response.close()
            return requests.HTTPError(f"status {response.status_code}", response=response)
        if response.is_redirect:
            hop, response.headers["Location"] = follow(call.service, url.string, response.headers["Location"])
            vars(response)["_hop"] = hop
        return response

    def build_response(self, req: PreparedRequest, resp: Any) -> Response:
        """Cookies, redirects and `url` belong to the service, not to the instance."""
        return super().build_response(req.original if isinstance(req, _Routed) else req, resp)

    def build_connection_pool_key_attributes(
        self, request: PreparedRequest, verify: Any, cert: Any = None
    ) -> tuple[Any, Any]:
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        if isinstance(request, _Routed) and request.tls_name and host["scheme"] == "https":
            return host, {**pool, "server_hostname": request.tls_name}
        return host, pool

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        pool.ConnectionCls = _WIRED.get(pool.ConnectionCls, pool.ConnectionCls)
        return pool

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs)
        self._pool_options = args, kwargs
        pooled.add(self)

    def drop_pools(self) -> None:
        self.proxy_manager = {}
        args, kwargs = self._pool_options
        self.init_poolmanager(*args, **kwargs)


class LoadBalancedSession(requests.Session):
    """A session in which a host such as `orders` is a service. `response.instance` tells who answered.

    Given no `Discovery`, it uses the process's default one. `options` are `HTTPAdapter`'s.
    """

    discovery: Discovery | None = None

    def __init__(self, discovery: Discovery | None = None, **options: Any) -> None:
        super().__init__()
        self.discovery = discovery
        adapter = LoadBalancedAdapter(discovery, **options)
        self.mount("http://", adapter)
        self.mount("https://", adapter)

    def send(self, request: PreparedRequest, **kwargs: Any) -> Response:
        """Each attempt passes through `Session.send`, which is where tracing opens a span."""
        unfinished: list[Call] = []
        token = _sending.set((request, unfinished))
        try:
            while True:
                try:
                    return super().send(request, **kwargs)
                except requests.RequestException:
                    if not unfinished:
                        raise
        finally:
            _sending.reset(token)

    def merge_environment_settings(self, url: Any, proxies: Any, stream: Any, verify: Any, cert: Any) -> Any:
        target = _service_in(url, self.discovery)
        if not target or target[0].settings.trust_env:
            return super().merge_environment_settings(url, proxies, stream, verify, cert)
        # The search for proxies, which would be ignored, costs more than all the balancing.
        if self.trust_env and verify in (True, None):
            verify = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or verify
        given = {"proxies": proxies, "stream": stream, "verify": verify, "cert": cert}
        merge: Any = requests.sessions.merge_setting
        return {name: merge(value, getattr(self, name)) for name, value in given.items()}


class _Routed(PreparedRequest):
    """A request, addressed to an instance."""

    def __init__(self, original: PreparedRequest, url: str, tls_name: str | None) -> None:
        vars(self).update(vars(original))
        self.original, self.url, self.tls_name = original, url, tls_name


class _HTTPConnection(HTTPConnection):
    """A connection that knows the attempt it carries."""

    _tripwire: Tripwire

    def connect(self) -> None:
        if wire := current_wire.get():
            wire.connecting = True
        super().connect()
        self._tripwire = Tripwire(self.sock)

    def _new_conn(self) -> socket.socket:
        # Not as requests' own connect timeout, which also limits the TLS handshake and each write of a body.
        if not (wire := current_wire.get()):
            return super()._new_conn()
        own, self.timeout = self.timeout, wire.connect_timeout
        try:
            connected = super()._new_conn()
        finally:
            self.timeout = own
        connected.settimeout(urllib3.Timeout.resolve_default_timeout(own))
        return connected

    def request(self, *args: Any, **kwargs: Any) -> None:
        if self.sock is None:
            self.connect()
        arm(self._tripwire, current_wire.get())
        super().request(*args, **kwargs)


class _HTTPSConnection(_HTTPConnection, HTTPSConnection):
    pass


_WIRED = {HTTPConnection: _HTTPConnection, HTTPSConnection: _HTTPSConnection}


def _service_in(url: str | None, discovery: Discovery | None) -> tuple[Discovery, re.Match[str]] | None:
    if match := _WITHOUT_PORT(url or ""):
        discovery = discovery or get_default()
        if discovery.balancer.is_service_host(match[2].lower()):
            return discovery, match
    return None


def _start(discovery: Discovery, request: PreparedRequest, host: str, timeout: Any) -> Call:
    connect, read = _timeouts(timeout)
    body = request.body or b""
    size = len(body) if isinstance(body, bytes | str) else None

    def header(name: str) -> str | None:
        value = request.headers.get(name)
        return value.decode("latin-1") if isinstance(value, bytes) else value

    hop = _hop_to(request)
    try:
        check_hop(hop, host)
        service = discovery.balancer.service_at(host)
        limit = None if read is None else max(read, connect or 0)
        return Call(service, request.method or "", header, size, limit, pinned_by(hop, service))
    except DiscoveryError as error:
        failure = as_client_error(requests.ConnectionError, error)
        vars(failure)["request"] = request
        raise failure from error


def _hop_to(request: PreparedRequest) -> Hop | None:
    """The redirect that led to this request.

    requests does not tell an adapter, and the site that redirected may have been another adapter's. Only the
    stack shows it.
    """
    frame: FrameType | None = sys._getframe(3)
    while frame:
        if frame.f_code.co_name == "resolve_redirects" and frame.f_locals.get("req") is request:
            hop: Hop = getattr(frame.f_locals["resp"], "_hop", OUTSIDE)
            return hop
        if frame.f_code is _FIRST_REQUEST:
            break
        frame = frame.f_back
    return None


_FIRST_REQUEST = requests.Session.request.__code__


def _timeouts(timeout: Any) -> tuple[float | None, float | None]:
    if isinstance(timeout, urllib3.Timeout):
        started = timeout.clone()
        started.start_connect()
        resolve = urllib3.Timeout.resolve_default_timeout
        return resolve(started.connect_timeout), started.read_timeout
    if isinstance(timeout, tuple) and len(timeout) == 2:
        return timeout
    return (timeout, timeout) if isinstance(timeout, int | float) else (None, None)


def _outcome(error: BaseException, wire: Wire) -> Outcome:
    if not isinstance(error, _NETWORK_ERRORS) or isinstance(error, requests.exceptions.ProxyError):
        return Outcome.ABANDONED
    unsent = not wire.sent and (wire.connecting or isinstance(error, requests.ConnectTimeout))
    return Outcome.UNREACHABLE if unsent else Outcome.BROKEN
