"""Nacos' "update instance", as governance that lapses the way Nacos' does.

Deploy scripts disable an instance before they stop it, and never enable its successor on the same address.
"""

import contextlib
from typing import TYPE_CHECKING, Literal

from discovery.errors import NotRegisteredError
from discovery.model import Status
from discovery.nacos.records import CLUSTER, RESERVED_KEYS
from discovery.server.access import SERVER, Caller
from discovery.server.database import RowKey, Transaction
from discovery.server.rules import NO_OVERRIDE

if TYPE_CHECKING:
    from discovery.server.app import Server

TICK_SECONDS = 5.0
LAPSE_TICKS = 12

Field = Literal["drained", "weight", "metadata"]
Key = tuple[str, str, str]


class Overrides:
    def __init__(self, server: "Server") -> None:
        self._server, self._governance = server, server.governance
        self._table = server.database.table("nacos-override", frozenset[Field], 3)
        self._absent: dict[RowKey, int] = {}
        server.every(TICK_SECONDS, self._tick)

    async def update(
        self,
        caller: Caller,
        key: Key,
        enabled: bool | None,
        weight: float | None,
        metadata: dict[str, str] | None,
    ) -> None:
        """Clients send the whole instance, so only what differs from the present one becomes an override."""
        caller.require("admin", key[0], key[1])
        service = self._server.registry.service(key[0], key[1])
        if not (entry := service.entries.get(key[2])):
            raise NotRegisteredError(f"{key[1]!r} has no instance at that address")
        shown, override = entry.instance, service.overrides.get(key[2], NO_OVERRIDE)
        different = {
            name: value
            for name, value in (metadata or {}).items()
            if shown.metadata.get(name) != value and name not in (CLUSTER, *RESERVED_KEYS)
        }
        if weight not in (None, shown.weight):
            await self._governance.set_weight(caller, *key, weight)
            await self._mark(key, "weight")
        if different:
            await self._governance.set_metadata(caller, *key, override.metadata | different)
            await self._mark(key, "metadata")
        if enabled and override.drained:
            await self._governance.drain(caller, *key, False)
            await self._mark(key, "drained", lapses=False)
        elif enabled is False and not (override.drained and shown.status is Status.OUT_OF_SERVICE):
            await self._governance.drain(caller, *key, True)
            await self._mark(key, "drained")

    async def _mark(self, key: Key, field: Field, *, lapses: bool = True) -> None:
        def change(transaction: Transaction) -> None:
            fields = transaction.get(self._table, key) or frozenset()
            transaction.put(self._table, key, (fields | {field} if lapses else fields - {field}) or None)

        await self._server.database.transact(change)

    async def _tick(self) -> None:
        registry = self._server.registry
        self._absent = {
            key: self._absent.get(key, 0) + 1
            for key in self._table.rows
            if key[2] not in registry.service(key[0], key[1]).entries and not registry.stale
        }
        for (namespace, name, instance_id), ticks in self._absent.items():
            if ticks > LAPSE_TICKS:
                await self._lift((namespace, name, instance_id))

    async def _lift(self, key: Key) -> None:
        for field in self._table.rows.get(key, ()):
            with contextlib.suppress(NotRegisteredError):  # an operator, or another node, was first
                if field == "drained":
                    await self._governance.drain(SERVER, *key, False)
                elif field == "weight":
                    await self._governance.set_weight(SERVER, *key, None)
                else:
                    await self._governance.set_metadata(SERVER, *key, {})
            await self._mark(key, field, lapses=False)
