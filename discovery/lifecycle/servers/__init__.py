"""Recognises the server that runs an app. Without one nothing registers, whatever ports are open."""

import functools
import socket
import sys
from collections.abc import Callable
from typing import Any

from discovery.lifecycle.servers.base import Server, Stack
from discovery.lifecycle.servers.embedded import Embedded, find_embedded
from discovery.lifecycle.servers.prefork import follow_gunicorn, follow_uwsgi
from discovery.lifecycle.servers.spawning import find_granian, find_hypercorn, find_uvicorn

__all__ = ["Embedded", "Server", "look", "watch"]

Found = Callable[[Server], None]


def look(found: Found, *, for_lifespan: bool = False) -> bool:
    """Whether a server is among the callers. `found` gets it, now or once a worker serves.

    `for_lifespan` says that the app will be told of its start-up, which is a better time to look again.
    """
    stack = Stack()
    if stack.within("gunicorn.arbiter"):
        follow_gunicorn(stack, found)
    elif hasattr(uwsgi := sys.modules.get("uwsgi"), "masterpid"):
        follow_uwsgi(uwsgi, found)
    elif server := find_uvicorn(stack) or find_granian(stack):
        found(server)
    elif hypercorn := find_hypercorn(stack):
        if not for_lifespan:
            found(hypercorn)
    else:
        return False
    return True


@functools.cache
def watch(found: Found) -> None:
    """Report servers that this process starts later.

    An audit hook sees each one bind, on its own thread, with no polling and no patching of its code.
    """

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.bind":
            if arguments[0].type == socket.SOCK_STREAM:
                on_socket(arguments[0])
        elif event == "os.putenv" and arguments[0] in (b"WERKZEUG_SERVER_FD", "WERKZEUG_SERVER_FD"):
            on_socket(None)

    def on_socket(bound: socket.socket | None) -> None:
        if server := find_embedded(Stack(), bound):
            found(server)
        elif bound:
            look(found)

    sys.addaudithook(audit)
