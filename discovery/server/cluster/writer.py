"""Carries this node's instances to etcd, and lets REST requests wait for that."""

import asyncio
import contextlib
from collections.abc import Sequence

from discovery.errors import DiscoveryError
from discovery.server.leases import LeaseKey

from .etcd import Message, delete_if_leased, put
from .instances import Instances, Write, encode_key
from .leases import Ordering
from .session import Session

WRITES_PER_ROUND = 1000
PATIENCE = 1.0
"""Seconds that a request waits for etcd. It is then answered all the same, as in an outage."""


class Writer(Ordering):
    def __init__(self, session: Session, instances: Instances) -> None:
        self._session, self._replica, self._instances = session, session.replica, instances
        self._prefix = self._replica.section("registrations", instances.apply)
        self._round_ended = asyncio.Event()

    async def flush(self) -> None:
        while self._instances.backlog:
            failed = True
            try:
                if writes := self._instances.plan(WRITES_PER_ROUND):
                    await self._replica.write(map(self._operation, writes))
                failed = False
            finally:
                self._instances.done(failed)
                self._round_ended.set()
                self._round_ended.clear()

    def _operation(self, write: Write) -> Message:
        key = self._prefix + write.key
        return put(key, write.value, write.owner) if write.value else delete_if_leased(key, write.owner)

    async def before(self, keys: Sequence[LeaseKey]) -> None:
        if keys and not self._session.stale:
            with contextlib.suppress(DiscoveryError, TimeoutError):
                async with asyncio.timeout(PATIENCE):
                    if len(keys) == 1:
                        await self._replica.catch_up_on(self._prefix + encode_key(keys[0]))
                    else:
                        await self._replica.catch_up()

    async def after(self, keys: Sequence[LeaseKey]) -> None:
        if not self._session.stale:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE):
                    while any(map(self._instances.is_pending, keys)):
                        await self._round_ended.wait()
