"""Long polls: requests that wait for one service, or for anything, to change."""

import asyncio
import contextlib
from typing import Annotated

import msgspec

from discovery.server.events import Dismissed, InstancesChanged, PolicyChanged, StaleChanged, Touched
from discovery.server.state import Registry, ServiceKey


class Poll(msgspec.Struct):
    index: int | None = None
    wait: Annotated[float, msgspec.Meta(ge=0, le=300)] = 30


class Polls:
    def __init__(self, registry: Registry) -> None:
        self._waiting: dict[ServiceKey | None, set[asyncio.Event]] = {}
        registry.bus.on(InstancesChanged, self._on_service)
        registry.bus.on(PolicyChanged, self._on_service)
        registry.bus.on(Touched, lambda event: self._wake(None))
        registry.bus.on(StaleChanged, self._wake_all)
        registry.bus.on(Dismissed, self._wake_all)

    async def wait(self, key: ServiceKey | None, seconds: float) -> None:
        waiting = self._waiting.setdefault(key, set())
        waiting.add(changed := asyncio.Event())
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await changed.wait()
        finally:
            waiting.remove(changed)
            if not waiting and self._waiting.get(key) is waiting:
                del self._waiting[key]

    def _on_service(self, event: InstancesChanged | PolicyChanged) -> None:
        if self._waiting:
            self._wake(event.service.key)
            self._wake(None)

    def _wake_all(self, event: object) -> None:
        for key in list(self._waiting):
            self._wake(key)

    def _wake(self, key: ServiceKey | None) -> None:
        for changed in self._waiting.pop(key, ()):
            changed.set()
