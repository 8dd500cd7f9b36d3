"""Translates the backend's calls into the native protocol's requests."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from discovery import protocol
from discovery.backend import Backend, Cancel, Sink
from discovery.errors import ClosedError, ValidationError
from discovery.model import EVERY_SERVICE, Registration, ServiceInstance
from discovery.protocol import Check as Check
from discovery.settings import Settings
from discovery.url import RegistryUrl

from .link import Link
from .servers import Servers

_encode = msgspec.json.Encoder().encode


class NativeRegistration(Registration, frozen=True, kw_only=True, gc=False):
    """With `persistent`, the server stores the entry until it is deregistered, and can check its health."""

    persistent: bool = False
    check: Check | None = None

    def __post_init__(self) -> None:
        Registration.__post_init__(self)
        if self.check is not None:
            if not self.persistent:
                raise ValidationError("check needs persistent=True: the server checks only what it stores")
            try:
                msgspec.convert(msgspec.to_builtins(self.check), Check)
            except (msgspec.ValidationError, TypeError) as error:
                raise ValidationError(f"check is not valid: {error}") from None

    __hash__ = Registration.__hash__

    @property
    def ephemeral(self) -> bool:
        return not self.persistent


class _Options(msgspec.Struct):
    """There are none."""


class NativeBackend(Backend):
    governs = True

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        super().__init__(url, settings)
        url.parse_options(_Options)
        self._servers = Servers(url, settings)
        self._next_id = itertools.count(1).__next__
        self._lock = threading.Lock()
        self._link: Link | None = None
        self._closed = False

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        return self._call(protocol.Query(self._next_id(), service_id)).instances or ()

    def get_services(self) -> Sequence[str]:
        return self._call(protocol.List(self._next_id())).services or ()

    def watch(self, service_id: str, sink: Sink[ServiceInstance]) -> Cancel:
        return self._connected().watch(service_id, sink)

    def watch_services(self, sink: Sink[str]) -> Cancel:
        return self._connected().watch(EVERY_SERVICE, sink)

    def register(self, registration: Registration) -> None:
        self.register_all([registration])

    def register_all(self, registrations: Iterable[Registration]) -> None:
        held, stored = [], []
        for each in registrations:
            if type(each) is Registration:
                held.append(each)
            elif isinstance(each, NativeRegistration) and each.persistent:
                stored.append(protocol.Persistent(each.to_instance(), each.check))  # type: ignore[arg-type]
            else:
                held.append(each.to_instance())  # type: ignore[arg-type]
        self._send_batch(protocol.Persist, stored)
        self._send_batch(protocol.Publish, held)

    def deregister(self, registration: Registration) -> None:
        self.deregister_all([registration])

    def deregister_all(self, registrations: Sequence[Registration]) -> None:
        stored = [
            each.key for each in registrations if isinstance(each, NativeRegistration) and each.persistent
        ]
        self._send_batch(protocol.Forget, stored)
        self._send_batch(protocol.Cancel, [each.key for each in registrations])

    def set_drained(self, service_id: str, instance_id: str, drained: bool) -> None:
        self._call(protocol.Drain(self._next_id(), service_id, instance_id, drained))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._link:
            self._link.close(self._closed_error())
        self._servers.close_silent()

    def abandon(self) -> None:
        self._closed = True
        if self._link:
            self._link.abandon()
            self._link = None
        self._servers.close_silent()

    def _closed_error(self) -> ClosedError:
        return ClosedError(f"the link to {self.description} is closed")

    def _connected(self) -> Link:
        if (link := self._link) and not link.error:
            return link
        with self._lock:
            if self._closed:
                raise self._closed_error()
            if not self._link or self._link.error:
                self._link = Link(self._servers, self._next_id, self._lost)
            return self._link

    def _lost(self) -> None:
        if not self._closed:
            self.on_reset()

    def _call(self, request: protocol.Request) -> protocol.Reply:
        return self._connected().call(request.id, _encode(request))

    def _send_batch(self, kind: Any, items: list[Any]) -> None:
        """In several requests, if it is past the limits of one."""
        if not items:
            return
        size = protocol.MAX_BATCH
        if len(items) <= size:
            request = _encode(kind(request_id := self._next_id(), items))
            if len(request) < protocol.MAX_MESSAGE_BYTES:
                self._connected().call(request_id, request)
                return
            size = (len(items) + 1) // 2
        for start in range(0, len(items), size):
            self._send_batch(kind, items[start : start + size])
