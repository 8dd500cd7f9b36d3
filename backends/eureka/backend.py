"""Leases, statuses and overrides over Eureka's REST API."""

import random
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote

import msgspec

from discovery.backend import Backend, Cancel, Sink
from discovery.errors import AuthError, NotRegisteredError
from discovery.model import Registration, ServiceInstance, Status
from discovery.settings import Settings
from discovery.url import RegistryUrl

from .._http import HttpLink, Reply
from . import records
from .catalog import Catalog
from .reader import Reader
from .records import Entry, EntryReply, Key

DEFAULT_PORT = 8761
DRAIN_KEPT_SECONDS = 3600
"""How long a drain waits for its instance to come back: as long as Eureka keeps an unused override."""


class _Options(msgspec.Struct):
    poll: Annotated[float, msgspec.Meta(ge=0.01, le=30)] = 2.0
    """Seconds between delta fetches."""
    lease: Annotated[int, msgspec.Meta(ge=6, le=3600)] = 30
    """Seconds that an entry lives without renewal. It is renewed three times as often."""


class _Lease(NamedTuple):
    stamp: int
    renew_at: float


class EurekaBackend(Backend):
    has_namespaces = False
    default_drain = 20.0  # Eureka's caches want more, and Kubernetes kills a pod after 30 s
    default_hold_back = 90.0  # a Java provider's next heartbeat, then the server's cache, then a margin

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        super().__init__(url, settings)
        self._options = url.parse_options(_Options)
        self._base = quote(url.path) or "/eureka"
        self._link = HttpLink(url, settings, DEFAULT_PORT)
        self._reader = Reader(self._link, self._base, self.description, self._options.poll, settings.timeout)
        self._leases: dict[tuple[str, str], _Lease] = {}

    # Reading. Eureka ignores the case of names.

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        return self._reader.read(lambda catalog: catalog.instances(service_id.lower()))

    def get_services(self) -> Sequence[str]:
        return self._reader.read(Catalog.names)

    def watch(self, service_id: str, sink: Sink[ServiceInstance]) -> Cancel:
        return self._reader.watch(service_id.lower(), sink)

    def watch_services(self, sink: Sink[str]) -> Cancel:
        return self._reader.watch(None, sink)

    def get_status(self, registration: Registration) -> Status:
        entry = self._look_up(Key.of(*registration.key), self._deadline())
        return entry.shown_status if entry and not entry.left else Status.UNKNOWN

    # Writing

    def check(self, registration: Registration) -> None:
        records.check(registration)

    def register(self, registration: Registration) -> None:
        deadline, lease = self._deadline(), self._options.lease
        old = self._look_up(Key.of(*registration.key), deadline)
        status, stamp = records.stored_status(registration.status), _stamp_after(old)
        if old and status is Status.OUT_OF_SERVICE and old.override == Status.UP:
            status = Status.DOWN  # someone has forced it up, which only this outranks
        elif old and not old.drained and {old.status, status} == {Status.UP, Status.OUT_OF_SERVICE}:
            # Registering cannot switch between these two, except by way of a third. An override would do
            # it, but that is the operator's.
            self._post(registration, Status.DOWN, deadline, stamp=stamp, lease=lease)
            stamp += 1
        self._post(registration, status, deadline, stamp=stamp, lease=lease)
        self._renewed(registration, stamp)

    def deregister(self, registration: Registration) -> None:
        key, deadline = Key.of(*registration.key), self._deadline()
        self._leases.pop(registration.key, None)
        old = self._look_up(key, deadline)
        if old and old.drained:
            # Cancelling would erase the override too. The entry stays, out of service and marked as left.
            stamp, lease = _stamp_after(old), DRAIN_KEPT_SECONDS
            self._post(registration, Status.OUT_OF_SERVICE, deadline, stamp=stamp, lease=lease, left=True)
        else:
            self._send("DELETE", key.path, "deregister", deadline)

    def renew(self, registrations: Sequence[Registration]) -> Iterable[Registration]:
        if not registrations:
            return ()
        # A renewal is copied to every peer and counts against self-preservation, so they are sent no more
        # often than the lease needs. One read finds out in between whether the server has lost its data.
        sample = random.choice(registrations)
        entry = self._look_up(Key.of(*sample.key), self._deadline())
        gone = {sample.key: sample} if not entry or _differs(entry, sample) else {}
        for registration in registrations:
            lease = self._leases.get(registration.key, _Lease(0, 0))
            if registration.key not in gone and (gone or lease.renew_at <= time.monotonic()):
                status = records.stored_status(registration.status)
                params = {"status": status.value, "lastDirtyTimestamp": lease.stamp}
                if self._send("PUT", Key.of(*registration.key).path, "renew", self._deadline(), params):
                    self._renewed(registration, lease.stamp)
                else:
                    gone[registration.key] = registration
        return gone.values()

    def set_drained(self, service_id: str, instance_id: str, drained: bool) -> None:
        deadline = self._deadline()
        entry = self._find(service_id, instance_id, deadline)
        if not entry or (drained and (entry.left or not self._override(entry, deadline))):
            raise NotRegisteredError(f"{service_id!r} has no instance {instance_id!r}")
        if entry.left:
            self._send("DELETE", entry.key.path, "resume", deadline)
        elif entry.overridden and not drained:
            status = records.stored_status(entry.own_status)
            self._send("DELETE", f"{entry.key.path}/status", "resume", deadline, {"value": status.value})

    def close(self) -> None:
        self._link.close()
        self._reader.close()

    def abandon(self) -> None:
        self._link.abandon()

    def _override(self, entry: Entry, deadline: float) -> bool:
        steps = [Status.OUT_OF_SERVICE]
        if entry.status == Status.OUT_OF_SERVICE and not entry.drained:
            steps.insert(0, Status.DOWN)  # Eureka stores no override that would change nothing
        path = f"{entry.key.path}/status"
        return all(self._send("PUT", path, "drain", deadline, {"value": step.value}) for step in steps)

    def _find(self, service_id: str, instance_id: str, deadline: float) -> Entry | None:
        """Anyone's entry. Another tool may file it under an app that is not its service's name."""
        if entry := self._look_up(Key.of(service_id, instance_id), deadline):
            return entry
        for listed in self._reader.read(lambda catalog: list(catalog.entries(service_id.lower()))):
            if listed.id == instance_id:
                return self._look_up(listed.key, deadline)
        return None

    def _look_up(self, key: Key, deadline: float) -> Entry | None:
        """The one read that the server does not answer from its cache."""
        if reply := self._send("GET", key.path, "read an instance", deadline):
            return records.decode(self._link.decode(reply, EntryReply, "read an instance").instance, key.path)
        return None

    def _post(self, registration: Registration, status: Status, deadline: float, **details: Any) -> None:
        path = self._base + Key.of(*registration.key).app_path
        body = records.encode(registration, status, **details)
        reply = self._link.request("POST", path, json=body, deadline=deadline)
        if reply.status not in (200, 204):
            error = self._link.error(reply, f"register at {path}")
            if isinstance(error, AuthError):  # the read just before it was allowed
                raise AuthError(f"{error}; under Spring Security, exempt {self._base}/** from CSRF checks")
            raise error

    def _send(
        self, method: str, path: str, doing: str, deadline: float, params: dict[str, Any] | None = None
    ) -> Reply | None:
        """None if Eureka has no such entry."""
        reply = self._link.request(method, self._base + path, params=params, deadline=deadline)
        if reply.status not in (200, 404):
            raise self._link.error(reply, doing)
        return reply if reply.status == 200 else None

    def _renewed(self, registration: Registration, stamp: int) -> None:
        # A second early, since `renew` comes by only every two.
        self._leases[registration.key] = _Lease(stamp, time.monotonic() + self._options.lease // 3 - 1)

    def _deadline(self) -> float:
        return time.monotonic() + self.settings.timeout


def _stamp_after(old: Entry | None) -> int:
    """Eureka ignores a write stamped earlier than its entry, which another machine's clock may have made."""
    return max(time.time_ns() // 1_000_000, old.last_dirty_timestamp + 1 if old else 0)


def _differs(entry: Entry, registration: Registration) -> bool:
    """Whether the status is not its owner's, as when an override was cleared with a status of its own."""
    return entry.left or not (entry.overridden or entry.status == records.stored_status(registration.status))
