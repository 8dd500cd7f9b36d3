"""The hook for Flask."""

import inspect
from collections.abc import Callable
from typing import Any, cast, overload
from wsgiref.types import WSGIEnvironment

from discovery.facade import Discovery, get_default
from discovery.lifecycle.health import HealthCheck
from discovery.lifecycle.hook import Hook

from ._extras import needs_extra
from ._factories import Factory, enable_or_decorate, refuse_a_second
from .wsgi import DiscoveryMiddleware

with needs_extra("flask"):
    from flask import Flask, current_app
    from werkzeug.exceptions import HTTPException, NotFound
    from werkzeug.local import LocalProxy

__all__ = ["current_discovery", "enable_discovery"]

current_discovery = cast(
    Discovery, LocalProxy(lambda: current_app.extensions.get("discovery") or get_default())
)
"""The `Discovery` of the app that is handling the request."""


@overload
def enable_discovery(app: Flask, **arguments: Any) -> Discovery: ...
@overload
def enable_discovery(app: Factory, **arguments: Any) -> Factory: ...
@overload
def enable_discovery(**arguments: Any) -> Callable[[Factory], Factory]: ...
def enable_discovery(app: Any = None, **arguments: Any) -> Any:
    """Register the app while a server runs it, and return its `Discovery`; or decorate an app factory.

    Keyword arguments are `listeners`, `health`, `registration` and settings, such as `name`.
    The app's own `DISCOVERY_*` configuration keys are read too.
    """
    return enable_or_decorate(app, Flask, lambda app: _enable(app, **arguments))


def _enable(app: Flask, health: HealthCheck | None = None, **arguments: Any) -> Discovery:
    def has_route(environ: WSGIEnvironment) -> bool:
        try:
            app.url_map.bind_to_environ(environ).match()
        except HTTPException as error:
            return not isinstance(error, NotFound)
        return True

    refuse_a_second(app.extensions.get("discovery"))
    hook = Hook(
        framework=app.config, health=_in_context(app, health) if callable(health) else health, **arguments
    )
    app.extensions["discovery"] = hook.discovery
    if hook.settings.enabled:
        app.wsgi_app = DiscoveryMiddleware(app.wsgi_app, has_route=has_route, hook=hook)  # type: ignore[method-assign]
        hook.install()
    return hook.discovery


def _in_context(app: Flask, check: Callable[[], Any]) -> HealthCheck:
    def run() -> object:
        with app.app_context():
            return check()

    async def arun() -> object:
        with app.app_context():
            return await check()

    return arun if inspect.iscoroutinefunction(check) else run
