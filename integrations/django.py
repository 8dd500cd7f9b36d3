"""The hook for Django: `application = with_discovery(get_wsgi_application())`, in wsgi.py or asgi.py."""

import inspect
from typing import Any
from wsgiref.types import WSGIEnvironment

from discovery.config import PREFIX
from discovery.lifecycle.hook import Hook

from . import asgi, wsgi
from ._extras import needs_extra

with needs_extra("django"):
    from django.conf import settings
    from django.urls import is_valid_path

__all__ = ["with_discovery"]


def with_discovery(application: Any, **arguments: Any) -> Any:
    """Wrap a WSGI or ASGI application, so that it is registered while a server runs it.

    Keyword arguments are `listeners`, `health`, `registration` and settings, such as `name`.
    The project's own `DISCOVERY_*` settings are read too. Views get the `Discovery` from `get_default()`.
    """
    is_asgi = any(map(inspect.iscoroutinefunction, (application, type(application).__call__)))
    own = {name: getattr(settings, name) for name in dir(settings) if name.startswith(PREFIX)}
    hook = Hook(asgi=is_asgi, framework=own, **arguments)
    if not hook.settings.enabled:
        return application
    if is_asgi:
        application = asgi.DiscoveryMiddleware(application, hook=hook)
    else:
        application = wsgi.DiscoveryMiddleware(application, has_route=_has_route, hook=hook)
    hook.install()
    return application


def _has_route(environ: WSGIEnvironment) -> bool:
    path = environ["PATH_INFO"]
    return bool(is_valid_path(path) or (settings.APPEND_SLASH and is_valid_path(f"{path}/")))
