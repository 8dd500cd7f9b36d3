"""Who has been heard on the network, and when to ask again. No I/O, no clock, no lock.

A host that crashes says nothing, and DNS-SD's records live for minutes, so silence is what ends an entry.
"""

from dataclasses import dataclass

from discovery.backend import Sink
from discovery.model import ServiceInstance

from .records import Announcement

ASK_SECONDS = 4.0
ASK_AGAIN_SECONDS = 1.5
"""Responders repeat a record at most once a second."""
SILENCE_SECONDS = 11.0
MIN_UNANSWERED = 3
"""Time alone will not do: it may be this process that was asleep."""


@dataclass(slots=True)
class _Heard:
    instance: ServiceInstance | None
    """None after a goodbye, which is remembered so that a late answer revives nothing."""
    revision: int
    at: float
    unanswered: int = 0


class Directory:
    def __init__(self) -> None:
        self.services: dict[str, dict[str, ServiceInstance]] = {}
        self.sinks: dict[str, list[Sink[ServiceInstance]]] = {}
        self.name_sinks: list[Sink[str]] = []
        self._heard: dict[str, _Heard] = {}
        self._asked_at = float("-inf")

    def unwatch(self, service_id: str, sink: Sink[ServiceInstance]) -> None:
        self.sinks[service_id].remove(sink)
        if not self.sinks[service_id]:
            del self.sinks[service_id]

    def hear(self, name: str, announcement: Announcement, now: float) -> None:
        instance, revision = announcement.instance, announcement.revision
        old = self._heard.get(name)
        if old and (revision < old.revision or (0 < revision == old.revision and not old.instance)):
            return
        self._heard[name] = _Heard(instance, revision, now)
        if old and old.instance and old.instance.key != instance.key:
            self._remove(old.instance)
        if not old or old.instance != instance:
            self._add(instance)

    def hear_goodbye(self, name: str, revision: int, now: float) -> None:
        old = self._heard.get(name)
        if old and revision < old.revision:  # from a process that another has taken over from
            return
        self._heard[name] = _Heard(None, revision, now)
        if old and old.instance:
            self._remove(old.instance)

    def tick(self, now: float) -> bool:
        """Drop the silent, and say whether to ask. All hear the answers, so one question serves all."""
        for name, heard in list(self._heard.items()):
            if now - heard.at > SILENCE_SECONDS and (heard.unanswered > MIN_UNANSWERED or not heard.instance):
                del self._heard[name]
                if heard.instance:
                    self._remove(heard.instance)
        live = [heard for heard in self._heard.values() if heard.instance]
        oldest = min((heard.at for heard in live), default=self._asked_at)
        if now - oldest < ASK_SECONDS or now - self._asked_at < ASK_AGAIN_SECONDS:
            return False
        self._asked_at = now
        for heard in live:
            heard.unanswered += 1
        return True

    def _add(self, instance: ServiceInstance) -> None:
        name = instance.service_id
        new = name not in self.services
        self.services.setdefault(name, {})[instance.instance_id] = instance
        for sink in self.sinks.get(name, ()):
            sink.update([instance], ())
        for name_sink in self.name_sinks if new else ():
            name_sink.update([name], ())

    def _remove(self, instance: ServiceInstance) -> None:
        name = instance.service_id
        if not self.services.get(name, {}).pop(instance.instance_id, None):
            return
        for sink in self.sinks.get(name, ()):
            sink.update((), [instance.instance_id])
        if not self.services[name]:
            del self.services[name]
            for name_sink in self.name_sinks:
                name_sink.update((), [name])
