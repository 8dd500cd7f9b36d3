"""What one link holds and watches."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future

import msgspec

from discovery.backend import Sink, skip_record
from discovery.errors import DiscoveryError
from discovery.model import ServiceInstance, Status
from discovery.nacos import messages as m
from discovery.nacos.payload import Envelope
from discovery.nacos.records import from_nacos

from .._records import MALFORMED
from .link import Link

Service = tuple[str, str]
"""A group and a bare name."""

ALMOST_ONE = 1.0000001
"""r-nacos reads a weight of exactly 1 as "leave it as it is", so a change back to 1 is written as this."""

_decode_instance = msgspec.json.Decoder(m.Instance).decode


class ListReader:
    """Nacos sends the whole list each time. Only the records that are new to this reader are decoded."""

    def __init__(self, service_id: str, clusters: frozenset[str]) -> None:
        self._service_id, self._clusters = service_id, clusters
        self._known: dict[bytes, ServiceInstance | None] = {}

    def read(self, info: m.ServiceInfo) -> list[ServiceInstance]:
        known = self._known
        self._known = {raw: known.get(raw) or self._decode(raw) for raw in map(bytes, info.hosts or ())}
        instances: dict[str, ServiceInstance] = {}
        for instance in filter(None, self._known.values()):
            # While its owner moves between servers, an instance is listed twice.
            if instance.status is not Status.UP or instance.instance_id not in instances:
                instances[instance.instance_id] = instance
        return list(instances.values())

    def _decode(self, raw: bytes) -> ServiceInstance | None:
        try:
            record = _decode_instance(raw)
            if self._clusters and (record.cluster_name or m.DEFAULT_CLUSTER) not in self._clusters:
                return None
            if record.weight == ALMOST_ONE:
                record.weight = 1.0
            return from_nacos(self._service_id, record)
        except MALFORMED as error:
            skip_record(self._service_id, error)
            return None


class Watch:
    def __init__(self, reader: ListReader, sink: Sink[ServiceInstance]) -> None:
        self.sink = sink
        self._reader = reader
        self._lock = threading.Lock()
        self._listed = False

    def report(self, info: m.ServiceInfo, *, pushed: bool) -> None:
        """The answer to subscribing may be older than a push that overtook it."""
        with self._lock:
            if pushed or not self._listed:
                self._listed = True
                self.sink.replace(self._reader.read(info))


class Naming:
    def __init__(self, link: Link, on_lost: Callable[[], None]) -> None:
        self.link = link
        self.slots: dict[Service, dict[str, m.Instance]] = {}
        """The ephemeral instances, by id. Nacos keeps one list for each connection and service."""
        self.removes_by_address = True
        """Until the server says that it does not: see `NacosBackend._store`."""
        self._on_lost = on_lost
        self._lock = threading.Lock()
        self._watches: dict[Service, set[Watch]] = {}
        self._unsubscribing: dict[Service, Future[bytes]] = {}
        link.on_push, link.on_retired = self._on_push, self._on_retired

    def add(self, service: Service, watch: Watch, deadline: float) -> None:
        with self._lock:
            if self.link.retired:
                raise type(self.link.retired)(*self.link.retired.args)
            self._watches.setdefault(service, set()).add(watch)
            unsubscribing = self._unsubscribing.get(service)
        if unsubscribing:  # or it could land after the new subscription, and end that
            self.link.reply(unsubscribing, deadline)

    def remove(self, service: Service, watch: Watch, unsubscribe: Callable[[], Future[bytes]]) -> None:
        with self._lock:
            if watch not in (watches := self._watches.get(service, set())):
                return
            watches.remove(watch)
            if watches:
                return
            del self._watches[service]
            self._unsubscribing = {key: sent for key, sent in self._unsubscribing.items() if not sent.done()}
            self._unsubscribing[service] = unsubscribe()

    def _on_push(self, envelope: Envelope) -> m.Response | None:
        if envelope.type != "NotifySubscriberRequest":
            return None
        info = msgspec.json.decode(envelope.body, type=m.NotifySubscriberRequest).service_info
        with self._lock:
            watches = list(self._watches.get((info.group_name or m.DEFAULT_GROUP, info.name), ()))
        for watch in watches:
            watch.report(info, pushed=True)
        return m.NotifySubscriberResponse()

    def _on_retired(self, error: DiscoveryError) -> None:
        with self._lock:
            groups: Iterable[set[Watch]] = self._watches.values()
            self._watches = {}
        for watches in groups:
            for watch in watches:
                watch.sink.fail(error)
        self._on_lost()
