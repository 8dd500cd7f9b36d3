"""This process's voice and ear on the network. All of it runs on one event loop."""

import asyncio
import random
import time
from collections.abc import Sequence

from zeroconf import (  # type: ignore[attr-defined]
    BadTypeInNameException,
    DNSOutgoing,
    DNSQuestion,
    DNSText,
    InterfaceChoice,
    RecordUpdate,
    RecordUpdateListener,
    ServiceInfo,
    Zeroconf,
)
from zeroconf.asyncio import AsyncZeroconf

from discovery.backend import skip_record
from discovery.model import Registration

from .._records import MALFORMED
from . import records
from .directory import Directory

SETTLE_SECONDS = 1.4
"""How long answers can take: a responder holds back for 1.2 s a record that it has just sent."""
_ANNOUNCE_AGAIN = (0.25, 1.25)
_GOODBYES, _GOODBYE_GAP = 3, 0.05
_INTERFACE_SECONDS = 10.0
_QUERY, _PTR, _INTERNET = 0, 12, 1


class Station(RecordUpdateListener):
    def __init__(self, interfaces: Sequence[str], namespace: str) -> None:
        self.directory = Directory()
        self._network = AsyncZeroconf(list(interfaces) or InterfaceChoice.All)
        self.zeroconf = self._network.zeroconf
        self._namespace = namespace
        self._own: dict[str, ServiceInfo] = {}
        self._revision = 0
        self._incomplete: list[ServiceInfo] = []
        self._tasks = [asyncio.create_task(self._follow_interfaces())]
        self._listening_since: float | None = None

    async def start(self) -> None:
        await self.zeroconf.async_wait_for_start()
        if not self.zeroconf.engine.senders:
            raise OSError("no interface has such an address")

    async def close(self) -> None:
        await self._network.async_close()

    # Speaking

    async def announce(self, registration: Registration) -> None:
        # The clock, so that the next process to hold this entry outranks this one.
        self._revision = max(self._revision + 1, time.time_ns() // 1000)
        info = records.encode(registration, self._namespace, self._revision)
        self._own[info.key] = info
        self.zeroconf.registry.async_update(info)
        self._hear(info)
        self._broadcast(info)
        for delay in _ANNOUNCE_AGAIN:
            asyncio.get_running_loop().call_later(delay, self._broadcast, info)

    async def say_goodbye(self, registrations: Sequence[Registration]) -> None:
        names = [records.record_name(registration, self._namespace).lower() for registration in registrations]
        leaving = [self._own.pop(name) for name in names if name in self._own]
        for info in leaving:
            self.zeroconf.registry.async_remove(info)
            self._hear(info, goodbye=True)
        for number in range(_GOODBYES if leaving else 0):
            await asyncio.sleep(_GOODBYE_GAP if number else 0)
            for info in leaving:
                self.zeroconf.async_send(self.zeroconf.generate_service_broadcast(info, 0))

    def _broadcast(self, info: ServiceInfo) -> None:
        # Not zeroconf's own repeats, which go on after the entry has changed or left.
        if self._own.get(info.key) is info:
            self.zeroconf.async_send(self.zeroconf.generate_service_broadcast(info, None))

    async def _follow_interfaces(self) -> None:
        while True:
            await asyncio.sleep(_INTERFACE_SECONDS)
            await self.zeroconf.async_update_interfaces()

    # Listening

    async def listen(self, patience: float) -> None:
        """Return once everyone has had time to answer. A process that looks nothing up asks nothing."""
        if self._listening_since is None:
            self._listening_since = time.monotonic()
            self.zeroconf.async_add_listener(self, None)
            self._tasks.append(asyncio.create_task(self._keep_asking()))
        await asyncio.sleep(self._listening_since + min(patience, SETTLE_SECONDS) - time.monotonic())

    async def _keep_asking(self) -> None:
        for _ in range(2):  # one may be lost
            self._ask()
            await asyncio.sleep(0.1)
        while True:
            if self.directory.tick(time.monotonic()):
                self._ask()
            await asyncio.sleep(random.uniform(0.2, 0.5))

    def _ask(self) -> None:
        # With no known answers, so that all reply; with an id, or it may be dropped as a duplicate.
        query = DNSOutgoing(_QUERY, multicast=False, id_=random.randrange(1, 65536))
        query.add_question(DNSQuestion(records.TYPE, _PTR, _INTERNET))
        self.zeroconf.async_send(query)

    def async_update_records(self, zc: Zeroconf, now: float, updates: list[RecordUpdate]) -> None:
        for update in updates:
            record = update.new
            if not (isinstance(record, DNSText) and record.key.endswith(f".{records.TYPE}")):
                continue
            try:
                info = ServiceInfo(records.TYPE, record.name, properties=record.text)
            except BadTypeInNameException as error:
                skip_record(record.name, error)
                continue
            if record.ttl == 0:
                self._hear(info, goodbye=True)
            elif record.is_expired(now):  # an old version leaves zeroconf's cache
                continue
            elif records.is_whole(info):
                self._hear(info)
            else:
                self._incomplete.append(info)

    def async_update_records_complete(self) -> None:
        incomplete, self._incomplete = self._incomplete, []
        for info in incomplete:
            info.load_from_cache(self.zeroconf)
            if info.server:
                self._hear(info)

    def _hear(self, info: ServiceInfo, goodbye: bool = False) -> None:
        if goodbye and not records.is_whole(info):
            return self.directory.hear_goodbye(info.key, 0, time.monotonic())
        try:
            announcement = records.decode(info)
        except MALFORMED as error:
            return skip_record(info.name, error)
        if announcement.namespace != self._namespace:
            return None
        if goodbye:
            return self.directory.hear_goodbye(info.key, announcement.revision, time.monotonic())
        return self.directory.hear(info.key, announcement, time.monotonic())
