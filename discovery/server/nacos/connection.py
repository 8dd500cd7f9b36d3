"""One Nacos client's gRPC connection."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable

from discovery.model import MAX_NAME_LENGTH
from discovery.nacos import messages as m
from discovery.nacos.payload import pack
from discovery.server.access import Caller
from discovery.server.state import Holder, ServiceKey

PUSH_PAUSE_SECONDS = 0.02
"""Each push is a whole list, so changes that follow one closely share the next."""

Compose = Callable[[], m.Request]


class Connection:
    def __init__(self, address: str, setup: m.ConnectionSetupRequest) -> None:
        labels = setup.labels or {}
        self.holder = Holder("nacos", (labels.get("AppName") or "")[:MAX_NAME_LENGTH], address)
        self.every_status = m.EVERY_STATUS_LABEL in labels
        self.callers: set[Caller] = set()
        """Whoever it has acted as: each request brings its own token."""
        self.slots: dict[ServiceKey, set[str]] = {}
        """The ids that it holds. As in Nacos, registering replaces all that it has of a service."""
        self.configs: dict[tuple[str, str, str], Callable[[], None]] = {}
        self.silent = 0
        self.closed = asyncio.Event()
        self._pending: dict[Hashable, Compose] = {}
        self._work = asyncio.Event()

    def push(self, topic: Hashable, compose: Compose) -> None:
        """The message is made when it can be sent, so a client that reads slowly costs one entry a topic."""
        self._pending[topic] = compose
        self._work.set()

    async def send_pushes(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        sent = 0
        while True:
            await self._work.wait()
            self._work.clear()
            for topic in list(self._pending):
                request = self._pending.pop(topic)()
                request.request_id = str(sent := sent + 1)
                await write(pack(request))
            await asyncio.sleep(PUSH_PAUSE_SECONDS)
