"""Durable data in etcd, behind the same interface as SQLite."""

from collections.abc import Mapping

from discovery.errors import AuthError, RegistryUnavailableError
from discovery.protocol import LimitError
from discovery.server.store import ConflictError, Feed, Item, Store

from .etcd import MAX_BYTES, EtcdError, delete, put, unchanged
from .replica import Change
from .session import Session


class EtcdStore(Store):
    def __init__(self, session: Session) -> None:
        self._session, self._replica = session, session.replica
        self._prefix = self._replica.section("data", self._apply)

    async def open(self, feed: Feed) -> None:
        self._feed = feed
        await self._session.open()

    async def commit(self, writes: Mapping[str, bytes | None], expect: Mapping[str, int]) -> None:
        for key, value in writes.items():
            if value and len(value) > MAX_BYTES:
                raise LimitError(f"{key:.300} has {len(value)} bytes; in a cluster the limit is {MAX_BYTES}")
        if not await self._session.wait_until_following():
            raise RegistryUnavailableError(
                f"this node is cut off from etcd, so the change was not made ({self._session.problem})"
            )
        operations = (
            delete(self._key(key)) if value is None else put(self._key(key), value)
            for key, value in writes.items()
        )
        conditions = (unchanged(self._key(key), version) for key, version in expect.items())
        try:
            if not await self._replica.write(operations, conditions):
                await self._replica.catch_up()
                raise ConflictError("another node changed the same entry")
        except (EtcdError, AuthError) as error:
            raise RegistryUnavailableError(
                f"etcd did not confirm the change, which may or may not have been made ({error})"
            ) from None

    async def close(self) -> None:
        await self._session.close()

    def _key(self, key: str) -> bytes:
        return self._prefix + key.encode()

    def _apply(self, changes: list[Change]) -> None:
        self._feed([Item(each.key.decode(errors="replace"), each.value, each.revision) for each in changes])
