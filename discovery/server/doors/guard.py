"""What every HTTP request passes first: where it comes from, whose it is, and how errors are told."""

import ipaddress
import logging
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from discovery.errors import AuthError, DiscoveryError
from discovery.model import DEFAULT_NAMESPACE
from discovery.protocol import Problem
from discovery.server.access import Caller, check_namespace
from discovery.server.tokens import Tokens

if TYPE_CHECKING:
    from discovery.server.app import Server

CALLER = "discovery.caller"
"""`request[CALLER]` is the `Caller`, in every handler that is not `public`."""

_UNREADABLE = (UnicodeError, web.RequestPayloadError, HttpProcessingError)

H = TypeVar("H", bound=Handler)


def public(handler: H) -> H:
    """Mark a handler that tells nothing about the fleet, and so needs no token."""
    handler.public = True  # type: ignore[attr-defined]
    return handler


def anytime(handler: H) -> H:
    """Mark a handler that answers even while the server turns clients away."""
    handler.anytime = True  # type: ignore[attr-defined]
    return handler


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def identify(tokens: Tokens, headers: Mapping[str, str], address: str, token: str | None = None) -> Caller:
    """Authenticate a request, and refuse one that a foreign web page made. Header names are lower-case."""
    host, origin, site = headers.get("host", ""), headers.get("origin"), headers.get("sec-fetch-site")
    # A proxy may rewrite Host, so with a token the browser's own word for "same origin" is enough.
    vouched = tokens.required and site == "same-origin"
    foreign = origin is not None and origin.partition("://")[2].lower() != host.lower()
    if (foreign and not vouched) or site in ("cross-site", "same-site"):
        raise AuthError("requests from a web page on another origin are refused")
    # A page can point its own name at this machine. It has no token, so only an open server is at risk.
    if not tokens.required and host and not is_loopback(_host_name(host)):
        raise AuthError(f"a server without tokens answers only as localhost, not as the Host {host!r:.100}")
    # "Bearer" may be missing: Prometheus 2.42 leaves it out when it discovers targets.
    bearer = re.sub(r"(?i)^bearer ", "", headers.get("authorization", "")).strip()
    return tokens.authenticate(token or bearer, address)


def _host_name(host: str) -> str:
    try:
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def namespace_of(request: web.Request) -> str:
    return check_namespace(request.query.get("namespace") or DEFAULT_NAMESPACE)


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    """Bytes are taken as JSON that is encoded already."""
    body = value if isinstance(value, bytes) else msgspec.json.encode(value)
    fixed = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return web.Response(
        body=body, status=status, content_type="application/json", headers={**fixed, **(headers or {})}
    )


def http_logger() -> logging.Logger:
    """For aiohttp, which would log a malformed request as a fault, and quote any token in it."""
    logger = logging.getLogger("discovery.server.http")
    logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], _UNREADABLE)))
    return logger


def guard(server: "Server") -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await respond(request, handler)
        server.responses[response.status] += 1
        return response

    async def respond(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if not getattr(request.match_info.handler, "public", False):
                if not getattr(request.match_info.handler, "anytime", False):
                    server.operations.check_ready()
                request[CALLER] = identify(server.tokens, request.headers, request.remote or "")
            return await handler(request)
        except DiscoveryError as error:
            problem = Problem.of(error)
            challenge = {"WWW-Authenticate": "Bearer"} if problem.http_status == 401 else None
            return json_response(problem, problem.http_status, challenge)
        except web.HTTPClientError as error:
            code = {404: "not_found", 413: "limit"}.get(error.status, "invalid")
            allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
            return json_response(Problem(code, error.text or error.reason), error.status, allow)
        except _UNREADABLE as error:
            return json_response(Problem("invalid", f"cannot read the request: {type(error).__name__}"), 400)
        except ConnectionError:
            return web.Response(status=400)  # nobody is left to read it

    return middleware
