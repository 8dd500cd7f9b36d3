"""The hook for any ASGI app: `app = DiscoveryMiddleware(app, name="orders")`."""

from collections.abc import Awaitable, Callable
from typing import Any

from discovery.errors import DiscoveryError
from discovery.lifecycle.hook import Hook
from discovery.lifecycle.servers.base import running_loop
from discovery.offloading import off_loop

__all__ = ["DiscoveryMiddleware"]

SCOPE_KEY = "discovery"

Message = Any  # each framework has a type of its own for these dictionaries
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


class DiscoveryMiddleware:
    """Registers the app while a server runs it, and answers the health path where the app gives a 404.

    Keyword arguments are `listeners`, `health`, `registration` and settings.
    """

    def __init__(self, app: App, *, hook: Hook | None = None, **arguments: Any) -> None:
        self.app = app
        self.hook = hook or Hook(asgi=True, **arguments)
        self.discovery = self.hook.discovery
        self._called = False
        if not hook:
            self.hook.install()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        scope[SCOPE_KEY] = self.discovery
        if scope["type"] == "lifespan" and self.hook.active:
            return await self._lifespan(scope, receive, send)
        if scope["type"] == "http":
            if not self._called:
                await _aside(self.hook.on_first_request)
                self._called = True
            path = self.hook.health_path
            if path and scope["path"].endswith(path) and _asks_for(scope, path):
                return await self._health(scope, receive, send)
        return await self.app(scope, receive, send)

    async def _lifespan(self, scope: Message, receive: Receive, send: Send) -> None:
        hook = self.hook
        try:
            hook.on_lifespan()
        except DiscoveryError as error:
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"fail_fast is set: {error}"})
            raise

        async def receive_and_watch() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await _aside(hook.leave)
            return message

        async def send_and_watch(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                hook.starting = False
            elif message["type"].startswith("lifespan.shutdown"):
                await _aside(hook.finish)  # after the app's own, which may still call other services
            await send(message)

        try:
            await self.app(scope, receive_and_watch, send_and_watch)
        finally:
            hook.starting = False  # an app with no lifespan raises or returns, and is served all the same

    async def _health(self, scope: Message, receive: Receive, send: Send) -> None:
        missing = False

        async def send_unless_missing(message: Message) -> None:
            nonlocal missing
            missing |= message["type"] == "http.response.start" and message["status"] == 404
            if not missing:
                await send(message)

        await self.app(scope, receive, send_unless_missing)
        if missing:
            if not self.hook.running:
                self.hook.loop = running_loop()
            status, body = await _aside(self.hook.report) if self.hook.health else self.hook.report()
            headers = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(body)),
                (b"cache-control", b"no-store"),
            ]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body if scope["method"] == "GET" else b""})


def _asks_for(scope: Message, path: str) -> bool:
    return scope["method"] in ("GET", "HEAD") and scope["path"] in (path, scope.get("root_path", "") + path)


async def _aside(function: Callable[[], Any]) -> Any:
    """Off the loop, which the app's coroutine listeners and checks need. Under trio there is no such loop."""
    return await off_loop(function) if running_loop() else function()
