"""The HTTP link to a registry: several hosts, TLS, one deadline, and calls that `close` can end.

It drives a requests adapter and not a session, so it follows no redirect and keeps no cookie: credentials
go only to the hosts that the URL names.
"""

import base64
import contextlib
import copy
import functools
import re
import socket
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import quote, quote_plus

import msgspec
import requests
import urllib3
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPConnection, HTTPSConnection

from discovery.errors import (
    AuthError,
    ClosedError,
    DiscoveryError,
    RegistryUnavailableError,
    ValidationError,
)
from discovery.model import join_address
from discovery.settings import Settings
from discovery.tracing import untraced
from discovery.url import RegistryUrl

from ._sockets import Sockets

T = TypeVar("T")
Address = tuple[str, int]

MAX_REPLY_BYTES = 512 * 1024 * 1024

_FITS_HEADER = re.compile(r"[!-~][ -~]*").fullmatch


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    address: Address
    """The host that answered."""
    request: requests.PreparedRequest


def _overloaded(reply: Reply) -> bool:
    return reply.status in (429, 502, 503, 504)


class HttpLink:
    """Safe to share between threads. Creating one opens no socket.

    The URL's user name and password go with each request unless `basic_auth` is false. `server_name` is
    what the certificate must name, if not the host.
    """

    def __init__(
        self,
        url: RegistryUrl,
        settings: Settings,
        default_port: int,
        *,
        basic_auth: bool = True,
        verify: bool = True,
        server_name: str | None = None,
    ) -> None:
        self._url, self._settings = url, settings
        self._addresses = url.addresses(default_port)
        self._preferred = [0]  # a cell that branches share
        self._headers = {"Accept": "application/json", "Accept-Encoding": "gzip"}
        if basic_auth and url.username:
            login = f"{url.username}:{url.password or ''}".encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        self._tls: dict[str, Any] = {}
        if url.tls:
            context = url.ssl_context()
            if not verify:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            self._tls = {
                "ssl_context": context,
                "cert_reqs": context.verify_mode,
                "server_hostname": server_name,
            }
        self._open(Sockets())

    def _open(self, sockets: Sockets) -> None:
        self._sockets = sockets
        self._adapter = _Adapter(sockets, self._tls)

    @property
    def addresses(self) -> list[Address]:
        """The hosts, starting with the one that last answered."""
        first = self._preferred[0]
        return self._addresses[first:] + self._addresses[:first]

    def branch(self) -> Self:
        """A link with connections of its own, for a watch: closing it cancels only its calls."""
        branch = copy.copy(self)
        branch._open(self._sockets.branch())
        return branch

    def request(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, Any] | Sequence[tuple[str, Any]] | None = None,
        data: Mapping[str, str] | bytes | str | None = None,
        json: object = None,
        headers: Mapping[str, str] | None = None,
        address: Address | None = None,
        deadline: float | None = None,
        wait: float = 0.0,
        unwell: Callable[[Reply], bool] = _overloaded,
    ) -> Reply:
        """The first reply that is not `unwell`, whatever its status. Only send what can be repeated.

        `path` is whole and percent-encoded: the URL's own path is not put before it. `address` asks that one
        host only. The hosts share the time until `deadline` (on the monotonic clock; `settings.timeout`
        from now by default), and a long poll gets `wait` seconds more.
        """
        headers = {**self._headers, **(headers or {})}
        if not all(map(_FITS_HEADER, headers.values())):
            raise ValidationError(f"{self._url}: the token holds a character that HTTP does not allow")
        if json is not None:
            data, headers["Content-Type"] = msgspec.json.encode(json), "application/json"
        deadline = deadline or time.monotonic() + self._settings.timeout
        addresses = [address] if address else self.addresses
        problems = []
        for tried, each in enumerate(addresses):
            share = (deadline - time.monotonic()) / (len(addresses) - tried)
            location = f"{'https' if self._url.tls else 'http'}://{join_address(*each)}{path}"
            request = requests.Request(method, location, headers, params=params, data=data)
            try:
                reply = self._send(request, each, share, wait)
                if not unwell(reply):
                    if not address:
                        self._preferred[0] = self._addresses.index(each)
                    return reply
                problem = self._quote(reply)
            except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
                problem = _cause(error)
            if self._sockets.closed:
                raise ClosedError(f"the link to {self._url} is closed")
            if each == self.addresses[0]:
                self._preferred[0] = (self._preferred[0] + 1) % len(self._addresses)
            problems.append(problem if self._addresses == [each] else f"{join_address(*each)}: {problem}")
        raise RegistryUnavailableError(f"cannot reach {self._url}: {'; '.join(problems)}")

    def error(self, reply: Reply, doing: str) -> DiscoveryError:
        """The error for a reply that is no success. `doing` completes "could not ..."."""
        kinds = {400: ValidationError, 401: AuthError, 403: AuthError, 413: ValidationError}
        kind = kinds.get(reply.status, RegistryUnavailableError)
        refused = " refused the credentials, and" if kind is AuthError else ""
        return kind(f"{self._url}{refused} could not {doing}: {self._quote(reply)}")

    def decode(self, reply: Reply, shape: type[T], doing: str) -> T:
        """The JSON in a successful reply. Any other reply raises."""
        if not 200 <= reply.status < 300:
            raise self.error(reply, doing)
        try:
            return msgspec.json.decode(reply.body, type=shape)
        except (msgspec.MsgspecError, UnicodeDecodeError) as error:
            raise RegistryUnavailableError(
                f"{self._url} could not {doing}: its answer is not a registry's ({error})"
            ) from None

    def close(self) -> None:
        """End the calls in flight, those of branches too. Never waits."""
        self._sockets.shut()
        self._adapter.close()

    def abandon(self) -> None:
        """In a forked child: close the inherited sockets, and leave the parent's connections alone."""
        self._sockets.abandon()

    def _send(self, request: requests.Request, address: Address, seconds: float, wait: float) -> Reply:
        if seconds <= 0 or self._sockets.closed:
            raise TimeoutError
        deadline = time.monotonic() + seconds + wait
        proxies = None
        if self._settings.trust_env:
            proxies = requests.utils.get_environ_proxies(request.url)
            if "Authorization" not in request.headers:
                request.auth = requests.utils.get_netrc_auth(request.url)
        timeout: Any = urllib3.Timeout(connect=seconds, total=seconds + wait)
        body = bytearray()
        with untraced(), self._adapter.send(request.prepare(), timeout=timeout, proxies=proxies) as response:
            for chunk in response.iter_content(64 * 1024):
                body += chunk
                if time.monotonic() > deadline:
                    raise TimeoutError
                if len(body) > MAX_REPLY_BYTES:
                    raise OSError(0, f"the answer is larger than {MAX_REPLY_BYTES} bytes")
        return Reply(response.status_code, response.headers, bytes(body), address, response.request)

    def _quote(self, reply: Reply) -> str:
        if 300 <= reply.status < 400:
            return f"{reply.status}, a redirect, which is not followed: put its target in the URL"
        text = reply.body[:4096].decode(errors="replace")
        # An error page may repeat the request, whose token can come from a file or a login.
        secrets = [self._url.token, self._url.password]
        for name, value in reply.request.headers.lower_items():
            if name == "authorization" or name.endswith("token"):
                secrets.append(str(value).removeprefix("Basic "))
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            for form in (secret, quote(secret, safe=""), quote_plus(secret)):
                text = text.replace(form, "***")
        return f"{reply.status} {' '.join(text.split()):.300}".strip()


def _cause(error: BaseException) -> str:
    """What the system said. The libraries' own messages quote the URL, whose query may hold a secret."""
    while cause := error.__cause__ or error.__context__:
        if isinstance(error, TimeoutError) or getattr(error, "strerror", None):
            break
        error = cause
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return getattr(error, "strerror", None) or f"the exchange broke off ({type(error).__name__})"


class _Connection(HTTPConnection):
    """Hands its socket over before it connects, so that connecting can be cut short too."""

    def __init__(self, *args: Any, sockets: Sockets, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sockets = sockets

    def connect(self) -> None:
        with contextlib.ExitStack() as self._connecting:
            super().connect()
            assert self.sock
            self._sockets.add(self.sock)

    def _new_conn(self) -> socket.socket:
        timeout: Any = self.timeout
        deadline = time.monotonic() + timeout
        choices = socket.getaddrinfo(self._dns_host, self.port, type=socket.SOCK_STREAM)
        for tried, (family, kind, protocol, _, target) in enumerate(choices):
            try:
                with socket.socket(family, kind, protocol) as sock:
                    self._sockets.add(sock)
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    sock.settimeout(max(0.001, (deadline - time.monotonic()) / (len(choices) - tried)))
                    sock.connect(target)
                    # A TLS handshake takes its socket over, so a second handle stays with us until it ends.
                    self._sockets.add(self._connecting.enter_context(sock.dup()))
                    sock.settimeout(max(0.001, deadline - time.monotonic()))
                    return sock.dup()
            except OSError as error:
                failure = error
        raise failure


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


class _Adapter(HTTPAdapter):
    def __init__(self, sockets: Sockets, tls: dict[str, Any]) -> None:
        super().__init__(pool_maxsize=32)
        self._tls = tls
        self._pools: Any = {
            "http": functools.partial(_Pool, sockets=sockets),
            "https": functools.partial(_TlsPool, sockets=sockets),
        }
        self.poolmanager.pool_classes_by_scheme = self._pools

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        manager = super().proxy_manager_for(proxy, **options)
        if isinstance(manager, urllib3.ProxyManager):  # SOCKS has connections of its own kind
            manager.pool_classes_by_scheme = self._pools
        return manager

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        return super().build_connection_pool_key_attributes(*args, **kwargs)[0], self._tls

    def cert_verify(self, *args: Any, **kwargs: Any) -> None:
        """The URL's context has settled what to trust."""
