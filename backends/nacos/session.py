"""The way to a Nacos cluster: which server to use, and the login that goes with each request."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Generic, Protocol, TypeVar
from urllib.parse import quote

import msgspec

from discovery.errors import (
    AuthError,
    ClosedError,
    ConfigurationError,
    DiscoveryError,
    RegistryUnavailableError,
)
from discovery.model import join_address
from discovery.nacos import messages as m
from discovery.nacos.payload import TOKEN_HEADER
from discovery.settings import Settings
from discovery.url import RegistryUrl

from .._http import HttpLink
from .link import Link, Reply

DEFAULT_PORT = 8848
RENEW_RETRY_SECONDS = 10.0
LINGER_SECONDS = 5.0
"""How long a retired link outlives its successor's opening: time to register again, and to replicate."""


class LinkState(Protocol):
    """What a client keeps about one link."""

    link: Link


S = TypeVar("S", bound=LinkState)


class _Login(msgspec.Struct, rename="camel"):
    access_token: str
    token_ttl: float = 18_000.0


class Session(Generic[S]):
    """Opens a link on first use, and another when that one retires. `attach` makes each link's state."""

    def __init__(
        self,
        url: RegistryUrl,
        settings: Settings,
        grpc_offset: int,
        labels: dict[str, str | None],
        attach: Callable[[Link], S],
    ) -> None:
        self.current: S | None = None
        self.previous: S | None = None
        self._url, self._settings, self._labels, self._attach = url, settings, labels, attach
        self._addresses = [(host, port + grpc_offset) for host, port in url.addresses(DEFAULT_PORT)]
        if not all(0 < port < 65536 for _, port in self._addresses):
            raise ConfigurationError(f"url {url} has no gRPC port: that is the port plus {grpc_offset}")
        self._next = random.randrange(len(self._addresses))  # so that a fleet spreads over the servers
        self._tls = url.ssl_context() if url.tls else None
        if self._tls:
            self._tls.set_alpn_protocols(["h2"])
        self._http = HttpLink(url, settings, DEFAULT_PORT, basic_auth=False)
        self._base = quote(url.path) or "/nacos"
        self._links: list[Link] = []
        self._closed = False
        self._connecting, self._logging_in = threading.Lock(), threading.Lock()
        self._token, self._renew_at = url.token, 0.0

    def deadline(self) -> float:
        return time.monotonic() + self._settings.timeout

    @contextlib.contextmanager
    def holding(self, lock: threading.Lock, deadline: float) -> Iterator[None]:
        if not lock.acquire(timeout=max(0, deadline - time.monotonic())):
            raise RegistryUnavailableError(f"{self._url} did not answer in time")
        try:
            yield
        finally:
            lock.release()

    # The link

    def connect(self, deadline: float) -> S:
        self.check_open()
        if (state := self.current) and not state.link.retired:
            return state
        with self.holding(self._connecting, deadline):
            if (state := self.current) and not state.link.retired:
                return state
            if state:  # only a host from the URL is sent the token
                hosts = [host for host, _ in self._addresses]
                if (wanted := state.link.successor_host) in hosts:
                    self._next, state.link.successor_host = hosts.index(wanted), None
            self.previous, self.current = state, self._open_any(deadline)
            if state:
                state.link.close_after(LINGER_SECONDS)
            return self.current

    def _open_any(self, deadline: float) -> S:
        problems = []
        for left in range(len(self._addresses), 0, -1):
            address = self._addresses[self._next]
            self._next = (self._next + 1) % len(self._addresses)
            try:
                return self._open(address, time.monotonic() + (deadline - time.monotonic()) / left)
            except DiscoveryError as error:
                self.check_open()
                problems.append(str(error))
        raise RegistryUnavailableError("; ".join(problems))

    def _open(self, address: tuple[str, int], deadline: float) -> S:
        server = f"{self._url} (gRPC at {join_address(*address)})"
        try:
            link = Link(server, address, self._tls, self._settings.timeout)
        except OSError as error:
            raise RegistryUnavailableError(f"cannot reach {server}: {error.strerror}") from None
        self._links = [*(each for each in self._links if each.channel.is_open), link]
        try:
            if self._closed:
                link.close()
            link.open(self._labels, self._url.namespace, deadline)
        except BaseException:
            link.close()
            raise
        return self._attach(link)

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"the link to {self._url} is closed")

    # Requests

    def tell(self, link: Link, request: m.Request) -> Future[bytes]:
        """Send with the token at hand, and do not wait."""
        return link.send(request, self._token)

    def ask(self, link: Link, request: m.Request, deadline: float) -> Reply:
        return self.ask_all(link, [request], deadline)[0]

    def ask_all(self, link: Link, requests: Sequence[m.Request], deadline: float) -> list[Reply]:
        """The requests travel together, and may be applied in any order."""
        if not requests:
            return []

        def exchange(token: str | None) -> list[Reply]:
            pending = [link.send(request, token) for request in requests]
            return [link.reply(each, deadline) for each in pending]

        replies = exchange(token := self.token(deadline))
        if self._url.username and any(reply.code == m.Code.DENIED for reply in replies):
            return exchange(self.token(deadline, refused=token))
        return replies

    def ask_http(self, method: str, path: str, params: dict[str, object], deadline: float) -> None:
        refused = None
        for _ in range(2 if self._url.username else 1):
            refused = token = self.token(deadline, refused)
            headers = {TOKEN_HEADER: token} if token else {}
            reply = self._http.request(
                method, self._base + path, params={**params, **headers}, headers=headers, deadline=deadline
            )
            if reply.status != m.Code.DENIED:
                break
        if reply.status != m.Code.OK:
            raise self._http.error(reply, f"{method} {path}")

    def token(self, deadline: float, refused: str | None = None) -> str | None:
        """Logs in when the token is halfway through its life, or is the one that was `refused`."""
        if self._url.username:
            with self.holding(self._logging_in, deadline):
                if self._token == refused or not self._renew_at:
                    self._renew(deadline)
                elif (now := time.monotonic()) >= self._renew_at:
                    self._renew_at = now + RENEW_RETRY_SECONDS
                    with contextlib.suppress(RegistryUnavailableError):  # the old one may still be good
                        self._renew((now + deadline) / 2)
        return self._token

    def _renew(self, deadline: float) -> None:
        login = self._log_in(deadline)
        self._token, self._renew_at = login.access_token, time.monotonic() + login.token_ttl / 2

    def _log_in(self, deadline: float) -> _Login:
        form = {"username": self._url.username or "", "password": self._url.password or self._url.token or ""}
        for path in ("/v3/auth/user/login", "/v1/auth/users/login"):
            reply = self._http.request("POST", self._base + path, data=form, deadline=deadline)
            if reply.status not in (404, 501):
                break
        if reply.status == m.Code.FAILED and b"user" in reply.body.lower():  # 2.x, for an unknown user
            raise AuthError(f"{self._url} refused the credentials of {self._url.username!r}")
        return self._http.decode(reply, _Login, "log in")

    def close(self) -> None:
        self._closed = True
        self._http.close()
        for link in self._links:
            link.close()
        for link in self._links:
            link.channel.join(0.5)

    def abandon(self) -> None:
        self._closed = True
        self._http.abandon()
        for link in self._links:
            link.channel.abandon()
