"""Typed tables over a `Store`. Reads come from memory, which follows the store's feed."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar
from urllib.parse import quote, unquote

import msgspec

from discovery.protocol import StorageError
from discovery.server.store import ConflictError, Item, Store

logger = logging.getLogger("discovery.server")

T = TypeVar("T")
RowKey = tuple[str, ...]

_ATTEMPTS = 20


def join_key(table: str, key: RowKey) -> str:
    return "/".join(quote(part, safe="") for part in (table, *key))


def split_key(text: str) -> tuple[str, RowKey]:
    table, *key = map(unquote, text.split("/"))
    return table, tuple(key)


class Table(Generic[T]):
    def __init__(
        self, name: str, kind: type[T], parts: int, on_change: Callable[[RowKey, T | None], None] | None
    ) -> None:
        self.name = name
        self.rows: dict[RowKey, T] = {}
        self.on_change = on_change
        self._parts = parts
        self._decode = msgspec.json.Decoder(kind).decode

    def parse(self, key: RowKey, value: bytes | msgspec.Raw) -> T:
        if len(key) != self._parts:
            raise msgspec.ValidationError(f"the key must have {self._parts} parts")
        return self._decode(value)


class Transaction:
    """Collects writes. It commits only if nothing that it read with `get` has changed."""

    def __init__(self, items: dict[str, Item]) -> None:
        self._items = items
        self.writes: dict[str, bytes | None] = {}
        self.expect: dict[str, int] = {}

    def get(self, table: Table[T], key: RowKey) -> T | None:
        """The row as it was before this transaction."""
        text = join_key(table.name, key)
        self.expect[text] = self._items[text].version if text in self._items else 0
        return table.rows.get(key)

    def put(self, table: Table[T], key: RowKey, value: T | None) -> None:
        """None deletes the row."""
        self.writes[join_key(table.name, key)] = None if value is None else msgspec.json.encode(value)


class Database:
    def __init__(self) -> None:
        self.tables: dict[str, Table[Any]] = {}
        self.items: dict[str, Item] = {}
        """Everything stored, also in tables that this process has not declared."""
        self._writing = asyncio.Lock()
        self._store: Store | None = None

    def table(
        self,
        name: str,
        kind: type[T],
        parts: int,
        on_change: Callable[[RowKey, T | None], None] | None = None,
    ) -> Table[T]:
        """Declare a table, before `open`. Its keys have `parts` strings, and its rows are stored as JSON."""
        table = self.tables[name] = Table(name, kind, parts, on_change)
        return table

    async def open(self, store: Store) -> None:
        await store.open(self._apply)
        self._store = store

    async def transact(self, change: Callable[[Transaction], T]) -> T:
        """Run `change` and commit what it wrote; again if another node got in between."""
        # A caller that goes away must not part a commit from its arrival in memory.
        task = asyncio.create_task(self._transact(change))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody may be left to ask
        return await asyncio.shield(task)

    async def _transact(self, change: Callable[[Transaction], T]) -> T:
        assert self._store
        async with self._writing:
            for _ in range(_ATTEMPTS):
                result = change(transaction := Transaction(self.items))
                try:
                    if transaction.writes:
                        await self._store.commit(transaction.writes, transaction.expect)
                except ConflictError:
                    continue
                return result
        raise ConflictError("others keep changing the same entry; try again")

    def _apply(self, items: Sequence[Item]) -> None:
        for item in items:
            name, key = split_key(item.key)
            if item.value is not None:
                self.items[item.key] = item
            elif not self.items.pop(item.key, None):
                continue
            if table := self.tables.get(name):
                try:
                    self._apply_row(table, key, item.value)
                except (msgspec.DecodeError, UnicodeError) as error:
                    # Starting without it could undo a rejection, or drop the only token.
                    if not self._store:
                        raise StorageError(f"the stored entry {item.key} is damaged: {error}") from None
                    logger.error("ignored the damaged entry %s: %s", item.key, error)

    def _apply_row(self, table: Table[T], key: RowKey, value: bytes | None) -> None:
        row = None
        if value is not None:
            row = table.rows[key] = table.parse(key, value)
        elif table.rows.pop(key, None) is None:
            return
        if table.on_change:
            table.on_change(key, row)
