"""Nacos' naming service as a backend."""

import itertools
import re
import threading
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec

from discovery.backend import Backend, Cancel, Sink
from discovery.errors import ConfigurationError
from discovery.model import Registration, ServiceInstance
from discovery.nacos import messages as m
from discovery.nacos.payload import GRPC_PORT_OFFSET
from discovery.nacos.records import GROUP_PATTERN, check_name, join_name, split_name, to_nacos
from discovery.settings import Settings
from discovery.url import RegistryUrl

from .link import Link
from .naming import ALMOST_ONE, ListReader, Naming, Service, Watch
from .registration import CLUSTER_PATTERN, NacosRegistration, check_registration
from .session import Session

_SERVICES_AT_ONCE = 100

Slot = dict[str, m.Instance]


class Options(msgspec.Struct):
    group: Annotated[str, msgspec.Meta(pattern=GROUP_PATTERN)] = m.DEFAULT_GROUP
    """The group of names without one."""
    other_groups: str = ""
    """Groups whose services are listed too. Nacos lists one group at a time, and does not list groups."""
    cluster: Annotated[str, msgspec.Meta(pattern=CLUSTER_PATTERN)] = m.DEFAULT_CLUSTER
    """The cluster of registrations without one."""
    clusters: str = ""
    """Look up only instances in these."""
    grpc_offset: int = GRPC_PORT_OFFSET


class NacosBackend(Backend):
    default_drain = 3.0  # a second to replicate between servers, and up to another until the push

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        super().__init__(url, settings)
        if not re.fullmatch(r"[\w-]{1,64}", url.namespace, re.ASCII):
            raise ConfigurationError(f"namespace must be up to 64 letters, digits, _ and - for {url}")
        self.options = url.parse_options(Options)
        self._clusters = _names(url, "clusters", self.options.clusters, CLUSTER_PATTERN)
        self._other_groups = _names(url, "other_groups", self.options.other_groups, GROUP_PATTERN)
        self._persistent: dict[tuple[str, str], m.Instance] = {}
        self._writing = threading.Lock()
        labels: dict[str, str | None] = {"module": "naming", m.EVERY_STATUS_LABEL: "true"}
        self._session = Session(url, settings, self.options.grpc_offset, labels, self._attach)

    def _attach(self, link: Link) -> Naming:
        return Naming(link, lambda: self.on_reset())

    def _about(self, service: Service) -> dict[str, Any]:
        return {"namespace": self.url.namespace, "group_name": service[0], "service_name": service[1]}

    # Reading

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        request = m.ServiceQueryRequest(**self._about(check_name(service_id, self.options.group)))
        link = self._session.connect(deadline := self._session.deadline()).link
        info = self._session.ask(link, request, deadline).read(m.QueryServiceResponse).service_info
        return ListReader(service_id, self._clusters).read(info)

    def get_services(self) -> Sequence[str]:
        groups = list({self.options.group, *self._other_groups})
        requests = [m.ServiceListRequest(**self._about((group, ""))) for group in groups]
        link = self._session.connect(deadline := self._session.deadline()).link
        return [
            join_name(group, name, self.options.group)
            for group, reply in zip(groups, self._session.ask_all(link, requests, deadline), strict=True)
            for name in reply.read(m.ServiceListResponse).service_names or ()
        ]

    def watch(self, service_id: str, sink: Sink[ServiceInstance]) -> Cancel:
        service = check_name(service_id, self.options.group)
        naming = self._session.connect(deadline := self._session.deadline())
        watch = Watch(ListReader(service_id, self._clusters), sink)

        def cancel() -> None:
            request = m.SubscribeServiceRequest(subscribe=False, **self._about(service))
            naming.remove(service, watch, lambda: self._session.tell(naming.link, request))

        try:
            naming.add(service, watch, deadline)
            request = m.SubscribeServiceRequest(subscribe=True, **self._about(service))
            response = self._session.ask(naming.link, request, deadline).read(m.SubscribeServiceResponse)
        except BaseException:
            cancel()
            raise
        watch.report(response.service_info, pushed=False)
        return cancel

    # Writing

    def check(self, registration: Registration) -> None:
        check_registration(registration, self.options.group)

    def register(self, registration: Registration) -> None:
        self._write([registration], present=True)

    def register_all(self, registrations: Iterable[Registration]) -> None:
        self._write(registrations, present=True)

    def deregister(self, registration: Registration) -> None:
        self._write([registration], present=False)

    def deregister_all(self, registrations: Sequence[Registration]) -> None:
        self._write(registrations, present=False)

    def renew(self, registrations: Sequence[Registration]) -> Iterable[Registration]:
        """The connection keeps its entries alive, and the link watches the connection."""
        naming = self._session.current
        slots = naming.slots if naming and not naming.link.retired else {}
        return [
            each
            for each in registrations
            if each.ephemeral and each.instance_id not in slots.get(self._service(each), ())
        ]

    def _service(self, registration: Registration) -> Service:
        return split_name(registration.service_id, self.options.group)

    def _record(self, registration: Registration) -> m.Instance:
        own = registration.cluster if isinstance(registration, NacosRegistration) else None
        return to_nacos(registration, ephemeral=registration.ephemeral, cluster=own or self.options.cluster)

    def _write(self, registrations: Iterable[Registration], *, present: bool) -> None:
        changes: dict[Service, dict[str, m.Instance | None]] = {}
        for each in registrations:
            if each.ephemeral:
                record = self._record(each) if present else None
                changes.setdefault(self._service(each), {})[each.instance_id] = record
            else:
                self._write_persistent(each, present)
        remaining = iter(changes.items())
        while some := dict(itertools.islice(remaining, _SERVICES_AT_ONCE)):
            with self._session.holding(self._writing, deadline := self._session.deadline()):
                if present:
                    self._store(self._session.connect(deadline), some, deadline)
                else:
                    self._withdraw(some, deadline)

    def _withdraw(self, changes: dict[Service, dict[str, m.Instance | None]], deadline: float) -> None:
        for naming in filter(None, (self._session.previous, self._session.current)):
            if not any(naming.slots.get(service, {}).keys() & ids for service, ids in changes.items()):
                continue
            if naming.link.retired:
                naming.link.close()
            else:
                self._store(naming, changes, deadline)

    def _store(
        self, naming: Naming, changes: dict[Service, dict[str, m.Instance | None]], deadline: float
    ) -> None:
        """Nacos replaces a connection's whole list for a service, and empties it whichever address a
        deregistration names. r-nacos adds and removes by address. So the list is sent whole, and then what
        left it is removed in a batch: r-nacos needs that, and Nacos refuses it, which does no harm."""
        before = {service: naming.slots.get(service, {}) for service in changes}
        after = {service: _apply(changes[service], before[service]) for service in changes}
        services = [service for service in changes if before[service] or after[service]]
        requests = [self._replacement(service, before[service], after[service]) for service in services]
        for service in services:  # without an answer, either list may be the one that stands
            naming.slots[service] = before[service] | after[service]
        replies = self._session.ask_all(naming.link, requests, deadline)
        removals = []
        for service, reply in zip(services, replies, strict=True):
            naming.slots[service] = before[service] if reply.code else after[service]
            if not naming.slots[service]:
                del naming.slots[service]
            kept = {
                (each.ip, each.port) for each in after[service].values() or [*before[service].values()][:1]
            }
            left = [each for each in before[service].values() if (each.ip, each.port) not in kept]
            if left and not reply.code and naming.removes_by_address:
                removals.append(
                    m.BatchInstanceRequest(type=m.DEREGISTER, instances=left, **self._about(service))
                )
        for reply in self._session.ask_all(naming.link, removals, deadline):
            if reply.code == m.Code.BAD_PARAMETER:
                naming.removes_by_address = False
        for reply in replies:
            reply.read(m.InstanceResponse)

    def _replacement(self, service: Service, before: Slot, after: Slot) -> m.Request:
        about = self._about(service)
        if len(after) > 1:
            return m.BatchInstanceRequest(type=m.BATCH_REGISTER, instances=list(after.values()), **about)
        instance = next(iter((after or before).values()))
        return m.InstanceRequest(type=m.REGISTER if after else m.DEREGISTER, instance=instance, **about)

    def _write_persistent(self, registration: Registration, present: bool) -> None:
        """Nacos knows an entry by its address, so one that moves would stay at the old one for good."""
        key, service, record = registration.key, self._service(registration), self._record(registration)
        self._send_persistent(service, record, present)
        if (old := self._persistent.get(key)) and _place(old) != _place(record):
            others = (
                each for other, each in self._persistent.copy().items() if other != key and other[0] == key[0]
            )
            if _place(old) not in map(_place, others):
                self._send_persistent(service, old, present=False)
        if present:
            self._persistent[key] = record
        else:
            self._persistent.pop(key, None)

    def _send_persistent(self, service: Service, record: m.Instance, present: bool) -> None:
        link = self._session.connect(deadline := self._session.deadline()).link
        if link.abilities.get(m.PERSISTENT_BY_GRPC):
            request = m.PersistentInstanceRequest(
                type=m.REGISTER if present else m.DEREGISTER, instance=record, **self._about(service)
            )
            self._session.ask(link, request, deadline).read(m.InstanceResponse)
            return
        params: dict[str, object] = {
            "namespaceId": self.url.namespace,
            "serviceName": "@@".join(service),
            "groupName": service[0],
            "clusterName": record.cluster_name,
            "ip": record.ip,
            "port": record.port,
            "weight": record.weight,
            "healthy": str(record.healthy).lower(),
            "ephemeral": "false",
            "metadata": msgspec.json.encode(record.metadata),
        }
        self._session.ask_http("POST" if present else "DELETE", "/v1/ns/instance", params, deadline)

    def close(self) -> None:
        self._session.close()

    def abandon(self) -> None:
        self._session.abandon()


def _names(url: RegistryUrl, option: str, text: str, pattern: str) -> frozenset[str]:
    names = frozenset(filter(None, text.split(",")))
    for name in names:
        if not re.match(pattern, name):
            raise ConfigurationError(f"url {url} has a bad option: {option} cannot hold {name!r:.80}")
    return names


def _place(record: m.Instance) -> tuple[str, int, str | None]:
    return record.ip, record.port, record.cluster_name


def _apply(changes: dict[str, m.Instance | None], slot: Slot) -> Slot:
    slot = dict(slot)
    for instance_id, record in changes.items():
        old = slot.pop(instance_id, None)
        if record:
            if old and old.weight != 1 and record.weight == 1:
                record = msgspec.structs.replace(record, weight=ALMOST_ONE)
            slot[instance_id] = record
    return slot
