"""The hook for FastAPI, and for Starlette."""

from collections.abc import Callable
from typing import Annotated, Any, cast, overload

from discovery.facade import Discovery, get_default
from discovery.lifecycle.hook import Hook

from ._extras import needs_extra
from ._factories import Factory, enable_or_decorate, refuse_a_second
from .asgi import SCOPE_KEY, DiscoveryMiddleware

with needs_extra("fastapi"):
    from fastapi import Depends
    from starlette.applications import Starlette
    from starlette.requests import HTTPConnection

__all__ = ["DiscoveryDep", "enable_discovery", "get_discovery"]


async def get_discovery(connection: HTTPConnection) -> Discovery:
    # In a mounted app, `connection.app` is the innermost, which need not be the one with the hook.
    own: Discovery | None = getattr(connection.app.state, "discovery", None)
    return own or connection.scope.get(SCOPE_KEY) or get_default()


DiscoveryDep = Annotated[Discovery, Depends(get_discovery)]
"""A handler's parameter of this type gets the app's `Discovery`."""


@overload
def enable_discovery(app: Starlette, **arguments: Any) -> Discovery: ...
@overload
def enable_discovery(app: Factory, **arguments: Any) -> Factory: ...
@overload
def enable_discovery(**arguments: Any) -> Callable[[Factory], Factory]: ...
def enable_discovery(app: Any = None, **arguments: Any) -> Any:
    """Register the app while a server runs it, and return its `Discovery`; or decorate an app factory.

    Keyword arguments are `listeners`, `health`, `registration` and settings, such as `name`.
    """
    return enable_or_decorate(app, Starlette, lambda app: _enable(app, **arguments))


def _enable(app: Starlette, **arguments: Any) -> Discovery:
    refuse_a_second(getattr(app.state, "discovery", None))
    hook = Hook(asgi=True, **arguments)
    app.state.discovery = hook.discovery
    if hook.settings.enabled:
        app.add_middleware(cast(Any, DiscoveryMiddleware), hook=hook)
        hook.install()
    return hook.discovery
