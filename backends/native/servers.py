"""Where to connect, and as whom."""

import contextlib
import uuid
from collections import deque
from random import SystemRandom
from urllib.parse import quote, urlencode

from websockets.uri import WebSocketURI

from discovery.protocol import CONNECT_PATH, DEFAULT_PORT, authorization
from discovery.settings import Settings
from discovery.url import RegistryUrl

from .wire import Wire


class Servers:
    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        self.url = url
        self.timeout = settings.timeout
        self.addresses = deque(url.addresses(DEFAULT_PORT))
        """The first is the one in use. Clients start at a random one, and go round."""
        self.addresses.rotate(SystemRandom().randrange(len(self.addresses)))
        self.silent: list[Wire] = []
        """Wires that were given up on. They stay open until another works: a server that has only paused
        would take their closing for a crash, and tell callers that this process is gone."""
        self._hello = {"namespace": url.namespace, "name": settings.name or "", "client": uuid.uuid4().hex}
        self._headers = authorization(url)

    def close_silent(self) -> None:
        while self.silent:
            with contextlib.suppress(IndexError):
                self.silent.pop().abandon()

    def open(self, wire: Wire, address: tuple[str, int], *, fresh: bool = False) -> None:
        """With `fresh`, only to learn whether that server is up and not stale."""
        url = self.url
        query = urlencode({"namespace": url.namespace, "fresh": "true"} if fresh else self._hello)
        uri = WebSocketURI(url.tls, *address, quote(url.path) + CONNECT_PATH, query)
        timeout = self.timeout / min(3, len(self.addresses))  # a silent server must leave time for the next
        wire.open(uri, self._headers, url.ssl_context() if url.tls else None, timeout)
