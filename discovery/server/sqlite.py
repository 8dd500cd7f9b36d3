"""A single server's store: one SQLite file, used from one thread."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from discovery.protocol import StorageError
from discovery.server.store import ConflictError, Feed, Item, Store

SCHEMA_VERSION = 1
_APPLICATION_ID = 0x44534356

T = TypeVar("T")


class SqliteStore(Store):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "discovery-sqlite")
        self._connection: sqlite3.Connection | None = None
        self._version = 0

    async def open(self, feed: Feed) -> None:
        self._feed = feed
        feed(await self._run(self._load))

    async def commit(self, writes: Mapping[str, bytes | None], expect: Mapping[str, int]) -> None:
        self._feed(await self._run(lambda: self._write(writes, expect)))

    async def close(self) -> None:
        await self._run(lambda: self._connection.close() if self._connection else None)
        self._thread.shutdown()

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except ConflictError:
            raise
        except (sqlite3.Error, OSError) as error:
            kind = getattr(error, "sqlite_errorname", "")
            if kind.startswith("SQLITE_BUSY"):
                raise StorageError(f"another server is using {self._path.parent}") from None
            if kind.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise self._damaged(error) from None
            raise StorageError(f"cannot write {self._path}; is the disk full or read-only? {error}") from None

    def _damaged(self, reason: object) -> StorageError:
        return StorageError(
            f"{self._path} is damaged ({reason}) and was left as it is: restore it, or move it away"
        )

    def _create(self) -> None:
        """With its schema in it, so that an empty file can be told for a damaged one."""
        with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
            db.execute("CREATE TABLE items (key TEXT PRIMARY KEY, value BLOB, version INTEGER) STRICT")
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
            empty = db.serialize()
        self._path.touch(0o600, exist_ok=False)
        try:
            with self._path.open("wb") as file:
                file.write(empty)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            self._path.unlink()
            raise

    def _load(self) -> list[Item]:
        if not self._path.exists():
            self._create()
        self._connection = db = sqlite3.connect(self._path, timeout=1, isolation_level=None)
        # The lock is kept until the process ends, which is what refuses a second server.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")
        # SQLite takes a file that was cut to a byte or so, or to nothing, for a new one.
        if db.execute("PRAGMA page_count").fetchone()[0] == 0:
            raise self._damaged("it is cut short")
        with db:
            db.execute("BEGIN EXCLUSIVE")
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise self._damaged("it is some other program's database")
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) != SCHEMA_VERSION:
            raise StorageError(f"{self._path} has schema {version}; this server reads {SCHEMA_VERSION}")
        if (verdict := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise self._damaged(verdict)
        items = [Item(*row) for row in db.execute("SELECT key, value, version FROM items ORDER BY key")]
        self._version = max((item.version for item in items), default=0)
        return items

    def _write(self, writes: Mapping[str, bytes | None], expect: Mapping[str, int]) -> list[Item]:
        db = self._connection
        assert db
        self._version += 1
        items = [Item(key, value, self._version) for key, value in writes.items()]
        with db:
            db.execute("BEGIN")
            for key, version in expect.items():
                row = db.execute("SELECT version FROM items WHERE key = ?", [key]).fetchone()
                if (row[0] if row else 0) != version:
                    raise ConflictError(f"{key} was changed by someone else")
            db.executemany("DELETE FROM items WHERE key = ?", [[i.key] for i in items if i.value is None])
            db.executemany("REPLACE INTO items VALUES (?, ?, ?)", [i for i in items if i.value is not None])
        return items
