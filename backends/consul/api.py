"""py-consul over the shared HTTP link, which adds what it lacks: several agents, deadlines and a cancel."""

import contextlib
import copy
import functools
import time
from typing import Any, Self
from urllib.parse import quote

import consul.base

from discovery.errors import ConfigurationError, ValidationError
from discovery.settings import Settings
from discovery.url import RegistryUrl

from .._http import Address, HttpLink, Reply
from .settings import read_token, switch, variable, with_environment

DEFAULT_PORT = 8500


def fits_path(text: str) -> bool:
    """Consul takes names and ids as the end of a path, which it tidies before it looks."""
    return not {"", ".", ".."} & set(text.removesuffix("/").split("/")) and text.isprintable()


def is_unknown(reply: Reply) -> bool:
    """Whether the agent has no such service or check. Old agents say so with a 500."""
    phrases = (b"Unknown check", b"Unknown service", b"does not have associated TTL")
    return reply.status == 404 or (reply.status == 500 and any(phrase in reply.body for phrase in phrases))


def _unwell(reply: Reply) -> bool:
    return reply.status == 429 or (reply.status >= 500 and not is_unknown(reply))


class Agents:
    """The agents that the URL names."""

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        self._token_file = None if url.token else variable("CONSUL_HTTP_TOKEN_FILE")
        self._timeout = settings.timeout
        self.url = with_environment(url, settings)
        self._token = read_token(self._token_file) if self._token_file else self.url.token
        self.link = HttpLink(
            self.url,
            settings,
            DEFAULT_PORT,
            verify=switch("CONSUL_HTTP_SSL_VERIFY", True),
            server_name=variable("CONSUL_TLS_SERVER_NAME"),
        )

    def token(self) -> str | None:
        """A token file is read each time, since Vault and Nomad replace it while the app runs."""
        if self._token_file:
            with contextlib.suppress(ConfigurationError):
                self._token = read_token(self._token_file) or self._token
        return self._token

    def deadline(self, shares: int = 1) -> float:
        return time.monotonic() + self._timeout / shares

    def branch(self) -> Self:
        branch = copy.copy(self)
        branch.link = self.link.branch()
        return branch

    def ask(self, address: Address | None = None, deadline: float | None = None, wait: float = 0.0) -> Any:
        """py-consul's client for one agent, or for any. Its calls return the `Reply` as it came."""
        # Not through py-consul, which leaves the token out of some calls and lets a variable outrank it.
        headers = {"X-Consul-Token": token} if (token := self.token()) else {}
        request = functools.partial(
            self.link.request, headers=headers, address=address, deadline=deadline, wait=wait, unwell=_unwell
        )
        return _Client(_Transport(request, self.url.path))

    def require(self, reply: Reply, doing: str) -> Reply:
        if reply.status != 200:
            raise self.link.error(reply, doing)
        return reply


class _Transport:
    """Skips py-consul's decoding, which drops headers and fails a whole list for one bad entry."""

    def __init__(self, request: functools.partial[Reply], prefix: str) -> None:
        self._request, self._prefix = request, prefix

    def _send(self, method: str, _decode: object, path: str, headers: object = None, **parts: Any) -> Reply:
        if not fits_path(path[1:]):
            raise ValidationError(f"Consul's API cannot address {path!r:.200}")
        return self._request(method, quote(self._prefix + path, safe="/:"), **parts)

    get = functools.partialmethod(_send, "GET")
    put = functools.partialmethod(_send, "PUT")
    delete = functools.partialmethod(_send, "DELETE")


class _Client(consul.base.Consul):  # type: ignore[misc]
    def __init__(self, transport: _Transport) -> None:
        self._transport = transport
        super().__init__(host="", port=DEFAULT_PORT)

    def http_connect(self, *args: Any) -> _Transport:
        return self._transport
