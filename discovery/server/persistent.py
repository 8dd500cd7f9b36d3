"""Stored instances, such as a database's, and the health checks that the server runs on them."""

import asyncio
import logging
import random
from collections.abc import Callable, Sequence

import aiohttp
import msgspec
from msgspec.structs import replace

from discovery.errors import DiscoveryError
from discovery.model import ServiceInstance, Status
from discovery.protocol import Check, Key, Persistent
from discovery.server.access import Caller
from discovery.server.database import Database, RowKey, Transaction
from discovery.server.history import History
from discovery.server.state import Holder, Registry

logger = logging.getLogger("discovery.server")

FAILURES_UNTIL_DOWN = 2
STORE_SECONDS = 0.2
_CHECKS_AT_ONCE = 512


class Stored(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    instance: ServiceInstance
    check: Check | None = None
    healthy: bool | None = None
    """The check's last verdict. It is stored so that a restart keeps it, and every node learns of it."""

    @property
    def shown(self) -> ServiceInstance:
        if not self.check or self.healthy or self.instance.status is not Status.UP:
            return self.instance
        return replace(self.instance, status=Status.STARTING if self.healthy is None else Status.DOWN)


class PersistentInstances:
    def __init__(self, database: Database, registry: Registry, history: History) -> None:
        self.holder = Holder("persistent")
        self.is_mine: Callable[[RowKey], bool] = lambda key: True
        """Whether this node runs the instance's check. It is asked before each one."""
        self.table = database.table("instance", Stored, 3, self._on_change)
        self._database, self._registry, self._history = database, registry, history
        self._checks: dict[RowKey, asyncio.Task[None]] = {}
        self._verdicts: dict[RowKey, bool] = {}
        self._slots = asyncio.Semaphore(_CHECKS_AT_ONCE)
        self._session: aiohttp.ClientSession | None = None

    async def put(self, caller: Caller, namespace: str, batch: Sequence[Persistent]) -> None:
        def change(transaction: Transaction) -> None:
            written = []
            for each in batch:
                instance = msgspec.convert(each.instance, ServiceInstance, from_attributes=True)
                old = self.table.rows.get(key := (namespace, *instance.key))
                same_check = old and (old.check, old.instance.uri) == (each.check, instance.uri)
                new = Stored(instance, each.check, old.healthy if old and same_check else None)
                if new != old:
                    transaction.put(self.table, key, new)
                    written.append(key)
            self._note(transaction, caller, "register", written)

        await self._database.transact(change)

    async def remove(self, caller: Caller, namespace: str, keys: Sequence[Key]) -> None:
        def change(transaction: Transaction) -> None:
            found = [(namespace, *key) for key in keys if (namespace, *key) in self.table.rows]
            for key in found:
                transaction.put(self.table, key, None)
            self._note(transaction, caller, "deregister", found)

        await self._database.transact(change)

    async def close(self) -> None:
        for task in self._checks.values():
            task.cancel()
        await asyncio.gather(*self._checks.values(), return_exceptions=True)
        if self._session:
            await self._session.close()

    def _note(self, transaction: Transaction, caller: Caller, action: str, keys: Sequence[RowKey]) -> None:
        if keys:
            more = f"and {len(keys) - 1} more" if keys[1:] else ""
            self._history.note(transaction, caller, action, *keys[0], detail=more)  # type: ignore[misc]

    def _on_change(self, key: RowKey, row: Stored | None) -> None:
        if row:
            self._registry.publish(self.holder, key[0], [row.shown])
        else:
            self._registry.withdraw(self.holder, key[0], [(key[1], key[2])])
        self._verdicts.pop(key, None)
        if task := self._checks.pop(key, None):
            task.cancel()
        if row and row.check and not self._registry.stopping:
            self._checks[key] = asyncio.create_task(self._watch(key, row, row.check))

    async def _watch(self, key: RowKey, row: Stored, check: Check) -> None:
        """Runs until the row changes, which a new verdict makes it do."""
        failures = 0
        if row.healthy is not None:
            await asyncio.sleep(random.uniform(0, check.interval))
        while True:
            if self.is_mine(key) and not self._registry.starting:
                failures = 0 if await self._passes(row.instance, check) else failures + 1
                if not 0 < failures < FAILURES_UNTIL_DOWN:
                    self._report(key, row, healthy=not failures)
            else:  # drop a verdict that was shown here, and never stored
                self._registry.publish(self.holder, key[0], [row.shown])
            await asyncio.sleep(check.interval)

    def _report(self, key: RowKey, row: Stored, healthy: bool) -> None:
        # At once, so that this node's callers learn of it even while the store cannot be written.
        self._registry.publish(self.holder, key[0], [replace(row, healthy=healthy).shown])
        if healthy == row.healthy:
            self._verdicts.pop(key, None)
        else:
            self._verdicts[key] = healthy

    async def store_verdicts(self) -> None:
        """In one batch, since an outage turns many at once. One that is lost comes again with its check."""

        def change(transaction: Transaction) -> None:
            for key, healthy in self._verdicts.items():
                if row := transaction.get(self.table, key):
                    transaction.put(self.table, key, replace(row, healthy=healthy))

        if self._verdicts:
            try:
                await self._database.transact(change)
            except DiscoveryError as error:
                self._verdicts.clear()
                logger.debug("could not store the results of health checks: %s", error)

    async def _passes(self, instance: ServiceInstance, check: Check) -> bool:
        try:
            async with self._slots, asyncio.timeout(check.timeout):
                if check.kind == "tcp":
                    _, writer = await asyncio.open_connection(instance.host, instance.port)
                    writer.close()
                    return True
                self._session = self._session or aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(limit=0, force_close=True),
                    cookie_jar=aiohttp.DummyCookieJar(),
                )
                url = f"{'https' if instance.secure else 'http'}://{instance.address}{check.path}"
                async with self._session.get(url, allow_redirects=False) as response:
                    return response.status < 400
        except (OSError, ValueError, aiohttp.ClientError):
            return False
