"""`memory://`: a registry inside this process, for tests. Equal URLs share one; `memory://b` is another."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from discovery.backend import Backend, Cancel, Sink
from discovery.errors import NotRegisteredError
from discovery.model import Registration, ServiceInstance, Status
from discovery.settings import Settings
from discovery.url import RegistryUrl

T = TypeVar("T")


class _Store:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.services: dict[str, dict[str, ServiceInstance]] = {}
        self.drained: set[tuple[str, str]] = set()
        self.sinks: defaultdict[str, list[Sink[ServiceInstance]]] = defaultdict(list)
        self.name_sinks: list[Sink[str]] = []


_stores: defaultdict[tuple[str, str], _Store] = defaultdict(_Store)


class _Options(msgspec.Struct):
    """There are none."""


class MemoryBackend(Backend):
    remote = False
    default_drain = 0.0

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        super().__init__(url, settings)
        url.parse_options(_Options)
        self._store = _stores[str(url), url.namespace]

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        with self._store.lock:
            return [self._shown(instance) for instance in self._store.services.get(service_id, {}).values()]

    def get_services(self) -> Sequence[str]:
        return list(self._store.services)

    def watch(self, service_id: str, sink: Sink[ServiceInstance]) -> Cancel:
        return self._watch(self._store.sinks[service_id], sink, lambda: self.get_instances(service_id))

    def watch_services(self, sink: Sink[str]) -> Cancel:
        return self._watch(self._store.name_sinks, sink, self.get_services)

    def register(self, registration: Registration) -> None:
        name, instance = registration.service_id, registration.to_instance()
        with self._store.lock:
            self._store.services.setdefault(name, {})[instance.instance_id] = instance
            self._announce(instance)
            for sink in list(self._store.name_sinks):
                sink.update([name], ())

    def deregister(self, registration: Registration) -> None:
        name, instance_id = registration.key
        with self._store.lock:
            if not self._store.services.get(name, {}).pop(instance_id, None):
                return
            for sink in list(self._store.sinks[name]):
                sink.update((), [instance_id])
            if not self._store.services[name]:
                del self._store.services[name]
                for name_sink in list(self._store.name_sinks):
                    name_sink.update((), [name])

    def set_drained(self, service_id: str, instance_id: str, drained: bool) -> None:
        with self._store.lock:
            instance = self._store.services.get(service_id, {}).get(instance_id)
            if not instance and (drained or (service_id, instance_id) not in self._store.drained):
                raise NotRegisteredError(f"{service_id!r} has no instance {instance_id!r}")
            (self._store.drained.add if drained else self._store.drained.discard)((service_id, instance_id))
            if instance:
                self._announce(instance)

    def close(self) -> None:
        """There is no connection."""

    def abandon(self) -> None:
        # A child keeps a copy of the entries, and none of its parent's watches.
        store = self._store
        if store.pid != os.getpid():
            store.pid, store.lock = os.getpid(), threading.RLock()
            store.sinks, store.name_sinks = defaultdict(list), []

    def _watch(self, sinks: list[Sink[T]], sink: Sink[T], read: Callable[[], Sequence[T]]) -> Cancel:
        with self._store.lock:
            sinks.append(sink)
            sink.replace(read())
        return lambda: sinks.remove(sink)

    def _announce(self, instance: ServiceInstance) -> None:
        for sink in list(self._store.sinks[instance.service_id]):
            sink.update([self._shown(instance)], ())

    def _shown(self, instance: ServiceInstance) -> ServiceInstance:
        drained = instance.key in self._store.drained
        return instance.replace(status=Status.OUT_OF_SERVICE) if drained else instance
