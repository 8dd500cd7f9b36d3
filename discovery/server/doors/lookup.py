"""The shortcut for the commonest HTTP request, a plain lookup. Whatever it is unsure of goes to aiohttp."""

import re
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote

from discovery.errors import DiscoveryError
from discovery.model import DEFAULT_NAMESPACE
from discovery.server.access import check_namespace
from discovery.server.doors.guard import identify
from discovery.server.state import Registry, Service
from discovery.server.tokens import TokensChanged

if TYPE_CHECKING:
    from discovery.server.app import Server

_MAX_REQUEST_BYTES = 2048
_MAX_REMEMBERED = 4096
_REQUEST = re.compile(
    rb"GET /v1/services/([\w.$:@%-]+)/instances(?:\?([\w.=&-]*))? HTTP/1\.1\r\n((?:[\w-]+:[ -~]*\r\n)*)\r\n"
).fullmatch
_NOT_PLAIN = {"content-length", "transfer-encoding", "upgrade", "expect"}


def http_response(status: bytes, body: bytes, headers: bytes = b"") -> bytes:
    return (
        b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n"
        b"Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n%b\r\n%b"
    ) % (status, len(body), headers, body)


def list_headers(registry: Registry, service: Service) -> dict[str, str]:
    return {
        "X-Discovery-Index": str(service.revision),
        "X-Discovery-Stale": "true" if registry.stale else "false",
    }


class Lookups:
    def __init__(self, server: "Server") -> None:
        self._server, self._registry = server, server.registry
        # A client repeats its request byte for byte, so each is parsed and authorised once.
        self._allowed: dict[bytes, tuple[str, str, bool]] = {}
        server.registry.bus.on(TokensChanged, lambda event: self._allowed.clear())

    def answer(self, data: bytes) -> bytes | None:
        registry = self._registry
        if len(data) > _MAX_REQUEST_BYTES or registry.refusal:
            return None
        if not (asked := self._allowed.get(data) or self._allow(data)):
            return None
        self._server.responses[200] += 1
        service = registry.service(asked[0], asked[1])
        headers = b"X-Discovery-Index: %d\r\nX-Discovery-Stale: %b\r\n" % (
            service.revision,
            b"true" if registry.stale else b"false",
        )
        return http_response(b"200 OK", service.encoded_in_full(everything=asked[2]), headers)

    def _allow(self, data: bytes) -> tuple[str, str, bool] | None:
        if not (match := _REQUEST(data)):
            return None
        name, query_text, header_text = (part.decode() for part in match.groups(b""))
        lines = [line.partition(":") for line in header_text.splitlines()]
        headers = {key.lower(): value.strip() for key, _, value in lines}
        query = dict(parse_qsl(query_text, keep_blank_values=True))
        namespace, everything = query.pop("namespace", DEFAULT_NAMESPACE), query.pop("all", "false")
        if query or everything not in ("true", "false") or len(headers) < len(lines):
            return None
        if headers.keys() & _NOT_PLAIN or headers.get("connection", "keep-alive").lower() != "keep-alive":
            return None
        try:
            caller = identify(self._server.tokens, headers, "")
            self._server.operations.query(caller, check_namespace(namespace), name := unquote(name))
        except DiscoveryError:
            return None
        if len(self._allowed) >= _MAX_REMEMBERED:
            self._allowed.clear()
        asked = self._allowed[data] = namespace, name, everything == "true"
        return asked
