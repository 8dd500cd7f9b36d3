"""Servers that are a call in some program: werkzeug, waitress, wsgiref, gevent, Django's, hypercorn's."""

import os
import socket
from collections.abc import Sequence

from discovery.lifecycle.keeper.wire import Master
from discovery.lifecycle.ports import Bound, bound_to, once_listening
from discovery.lifecycle.servers.base import Server, Stack, running_loop

_MODULES = (
    "django.core.servers.basehttp",
    "gevent.baseserver",
    "hypercorn.asyncio.run",
    "waitress",
    "werkzeug.serving",
    "wsgiref.simple_server",
)


class Embedded(Server):
    def __init__(self, apps: Sequence[object], first: socket.socket, reloaded: bool) -> None:
        self._apps = apps
        self._seen: list[Bound] = []
        self.sockets = [first]
        self.loop = running_loop()
        if reloaded:
            self.master = Master(os.getppid(), reloads=True)
            self.signals = ()  # the reloader kills this process

    def listeners(self) -> list[Bound] | None:
        # A server with several sockets opens them one by one, so the answer must hold twice.
        before, self._seen = self._seen, bound_to(self.sockets)
        return once_listening(before) if before == self._seen and not self.closed else None

    def apps(self) -> Sequence[object]:
        return self._apps

    @property
    def closed(self) -> bool:
        return all(each.fileno() < 0 for each in self.sockets)


def find_embedded(stack: Stack, bound: socket.socket | None) -> Embedded | None:
    """`bound` is being bound. None means that werkzeug has taken its reloader's socket instead."""
    reloaded = os.environ.get("WERKZEUG_RUN_MAIN") == "true" and stack.within("werkzeug.serving")
    if stack.value("use_reloader", "werkzeug.serving") and not reloaded:
        return None  # this process only watches files
    if bound is None and reloaded and (server := stack.value("srv", "werkzeug.serving")):
        bound = server.socket
    apps = [app for name in ("app", "application", "wsgi_handler") for app in stack.values(name, *_MODULES)]
    apps += [getattr(server, "application", None) for server in stack.values("self", "gevent.baseserver")]
    if bound is None or not apps:
        return None
    reloaded |= os.environ.get("RUN_MAIN") == "true" and stack.within("django.core.servers.basehttp")
    found = Embedded(apps, bound, reloaded)
    found.tls = bool(stack.value("ssl_context", "werkzeug.serving"))
    return found
