"""Who changed what: the latest durable changes, each stored in the same batch as the change itself."""

import bisect
import logging
import secrets
import time

import msgspec

from discovery.server.access import Caller
from discovery.server.database import Database, RowKey, Transaction
from discovery.server.state import Registry

logger = logging.getLogger("discovery.server")

MAX_RECORDS = 10_000


class Record(msgspec.Struct, frozen=True):
    time: float
    who: str
    address: str
    action: str
    namespace: str = ""
    service: str = ""
    instance_id: str = ""
    detail: str = ""


class History:
    def __init__(self, database: Database, registry: Registry) -> None:
        self._registry = registry
        self._table = database.table("history", Record, 1, self._on_change)
        self._order: list[RowKey] = []

    def note(
        self,
        transaction: Transaction,
        caller: Caller,
        action: str,
        namespace: str = "",
        service: str = "",
        instance_id: str = "",
        detail: str = "",
    ) -> None:
        now = time.time_ns()
        record = Record(
            now / 1e9, caller.name, caller.address, action, namespace, service, instance_id, detail[:500]
        )
        transaction.put(self._table, (f"{now:020}-{secrets.token_hex(4)}",), record)
        # A few at a time, to keep the batch small.
        for key in self._order[: max(0, min(10, len(self._order) + 1 - MAX_RECORDS))]:
            transaction.put(self._table, key, None)

    def newest_first(self) -> list[Record]:
        return [self._table.rows[key] for key in reversed(self._order)]

    def _on_change(self, key: RowKey, record: Record | None) -> None:
        place = bisect.bisect_left(self._order, key)
        if record is None:
            del self._order[place]
        elif self._order[place : place + 1] != [key]:
            self._order.insert(place, key)
            if not self._registry.starting:
                what = (record.namespace, record.service, record.instance_id, record.detail)
                logger.info(
                    "%s by %r: %s", record.action, record.who, " ".join(map(repr, filter(None, what)))
                )
        self._registry.touch()
