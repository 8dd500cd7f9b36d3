"""The hook for any WSGI app: `application = DiscoveryMiddleware(application, name="orders")`."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from discovery.lifecycle.hook import Hook

__all__ = ["DiscoveryMiddleware"]


class DiscoveryMiddleware:
    """Registers the app while a server runs it, and adds the health route.

    Keyword arguments are `listeners`, `health`, `registration` and settings. `has_route(environ)` tells
    whether the app answers the health path itself; without it the app is asked, and a 404 means no.
    """

    def __init__(
        self,
        app: WSGIApplication,
        *,
        has_route: Callable[[WSGIEnvironment], bool] | None = None,
        hook: Hook | None = None,
        **arguments: Any,
    ) -> None:
        self.app = app
        self.hook = hook or Hook(**arguments)
        self.discovery = self.hook.discovery
        self._has_route = has_route
        self._called = False
        if not hook:
            self.hook.install()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        hook = self.hook
        if not self._called:
            hook.on_first_request()
            self._called = True
        if hook.server_hangs_up:
            start_response = _saying_close(start_response)
        hook.requests.add(token := object())
        try:
            if environ.get("PATH_INFO") == hook.health_path and environ["REQUEST_METHOD"] in ("GET", "HEAD"):
                return self._health(environ, start_response)
            return self.app(environ, start_response)
        finally:
            hook.requests.discard(token)

    def _health(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if self._has_route is None:
            if (own := self._ask_app(environ, start_response)) is not None:
                return own
        elif self._has_route(environ):
            return self.app(environ, start_response)
        status, body = self.hook.report()
        start_response(
            "200 OK" if status == 200 else "503 Service Unavailable",
            [
                ("Content-Type", "application/json"),
                ("Content-Length", str(len(body))),
                ("Cache-Control", "no-store"),
            ],
        )
        return [body] if environ["REQUEST_METHOD"] == "GET" else []

    def _ask_app(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes] | None:
        missing = False

        def start_unless_missing(status: str, *rest: Any) -> Callable[[bytes], object]:
            nonlocal missing
            missing = status.startswith("404")
            return len if missing else start_response(status, *rest)

        response = self.app(environ, start_unless_missing)

        def chunks() -> Iterator[bytes]:
            try:
                yield from (chunk for chunk in response if not missing)
            finally:
                if hasattr(response, "close"):
                    response.close()

        # A generator says its status only once it is read.
        body = chunks()
        first = list(itertools.islice(body, 1))
        return None if missing else itertools.chain(first, body)


def _saying_close(start_response: StartResponse) -> StartResponse:
    """Or a caller could send its next request on the connection, just as the server closes it."""

    def start(status: str, headers: list[tuple[str, str]], *rest: Any) -> Callable[[bytes], object]:
        if not any(name.lower() == "connection" for name, _ in headers):
            headers = [*headers, ("Connection", "close")]
        return start_response(status, headers, *rest)

    return start
