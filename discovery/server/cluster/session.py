"""A node's tie to etcd: its lease and its watch, made again whenever either breaks."""

import asyncio
import contextlib
import logging
import math
import random
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any

from discovery.errors import DiscoveryError

from .etcd import Etcd, EtcdError
from .options import EtcdOptions
from .replica import Replica
from .timing import HEARTBEAT, LEASE, SETTLE, STALE_AFTER, VERIFY

logger = logging.getLogger("discovery.cluster")

RETRY = 0.25


class Session:
    def __init__(self, options: EtcdOptions) -> None:
        self.node_id = secrets.randbits(62) + 1
        """Also the number of the node's lease, which it asks for again after losing it."""
        self.etcd = Etcd(options)
        self.replica = Replica(self.etcd, options.prefix)
        self.jobs: list[Callable[[], Coroutine[Any, Any, None]]] = [self.replica.follow, self._verify]
        """They run for as long as memory follows etcd. If one raises, the session starts again."""
        self.problem: str | None = None
        self._following = asyncio.Event()
        self._heard = -math.inf
        self._settled_at = -math.inf
        self._task: asyncio.Task[None] | None = None
        self._loaded = asyncio.get_running_loop().create_future()

    @property
    def stale(self) -> bool:
        """Read from the clock, so that it is true from the first moment after a pause of this process."""
        return time.monotonic() - self._heard > STALE_AFTER

    @property
    def settled(self) -> bool:
        """Nothing has gone wrong lately, so no client has had a reason to move."""
        return self._following.is_set() and not self.stale and time.monotonic() > self._settled_at

    async def open(self) -> None:
        """Wait until everything is loaded. Only what waiting cannot mend is raised."""
        self._task = asyncio.create_task(self._run())
        await self._loaded

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self.etcd.close()

    async def wait_until_following(self) -> bool:
        """Sit out a change of endpoint, but not an outage."""
        if not self.stale:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._following.wait(), 1)
        return self._following.is_set() and not self.stale

    async def _run(self) -> None:
        while True:
            try:
                await self._attend()
            except* Exception as errors:
                self._fail(errors.exceptions[0])
            await asyncio.sleep(RETRY * random.uniform(0.5, 1.5))

    async def _attend(self) -> None:
        await self.etcd.connect()
        await self.etcd.grant(self.node_id, LEASE)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._renew())
            await self.replica.load()
            logger.info("following etcd at %s", self.etcd.endpoint)
            self.problem = None
            self._hear(interrupted=True)
            self._following.set()
            if not self._loaded.done():
                self._settled_at = -math.inf
                self._loaded.set_result(None)
            for job in self.jobs:
                tasks.create_task(job())

    def _fail(self, error: Exception) -> None:
        self._following.clear()
        if not self._loaded.done() and not isinstance(error, EtcdError):
            self._loaded.set_exception(error)
        elif self.problem is None:
            unexpected = None if isinstance(error, DiscoveryError) else error
            logger.warning("cut off from etcd, and trying again: %s", error, exc_info=unexpected)
        self.problem = str(error)

    async def _renew(self) -> None:
        while True:
            await self.etcd.renew(self.node_id, timeout=STALE_AFTER - HEARTBEAT)
            if self._following.is_set():
                self._hear(interrupted=self.stale)
            await asyncio.sleep(HEARTBEAT)

    def _hear(self, interrupted: bool) -> None:
        self._heard = time.monotonic()
        if interrupted:
            self._settled_at = self._heard + SETTLE

    async def _verify(self) -> None:
        while True:
            await asyncio.sleep(VERIFY * random.uniform(0.5, 1.5))
            await self.replica.verify()
