"""Keeps memory equal to the keys under one prefix: lists them, follows their changes, and checks itself."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .etcd import TIMEOUT, Etcd, EtcdError, Message, batches, put
from .messages import pb


class Change(NamedTuple):
    key: bytes
    """Without the section's prefix."""
    value: bytes | None
    """None when the key is gone."""
    lease: int
    revision: int
    """0 for a key that went while nobody was watching."""


Apply = Callable[[list[Change]], None]


class Replica:
    def __init__(self, etcd: Etcd, prefix: bytes) -> None:
        self.revision = 0
        """Memory is what etcd held at this revision."""
        self.bytes_seen = 0
        """The size of the changes followed so far, which etcd's history also holds."""
        self.on_followed: Callable[[], None] = lambda: None
        """Called after each message of the watch has been applied."""
        self._etcd = etcd
        self._prefix = prefix
        self._sections: dict[bytes, Apply] = {}
        self._revisions: dict[bytes, int] = {}
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []
        self._last_round_trip = 0.0
        self._writing_since: list[float] = []

    def section(self, name: str, apply: Apply) -> bytes:
        """Send the changes under `name/` to `apply`, after earlier sections'. Returns the keys' prefix."""
        self._sections[name.encode()] = apply
        return self._prefix + f"{name}/".encode()

    @property
    def lag(self) -> float:
        """Seconds that this node's latest write took to come back on the watch, or has taken so far."""
        waiting = time.monotonic() - self._writing_since[0] if self._writing_since else 0.0
        return max(waiting, self._last_round_trip)

    async def load(self) -> None:
        """Read everything, and report what differs from memory."""
        missing = set(self._revisions)
        async for revision, items in self._etcd.pages(self._prefix):
            if revision < self.revision:  # restored from a backup or emptied: its numbers mean other things
                self._revisions = dict.fromkeys(self._revisions, 0)
                self.revision = 0
            missing.difference_update(item.key for item in items)
            self._apply((item, False) for item in items if self._revisions.get(item.key) != item.revision)
        self._apply((pb.KeyValue(key=key), True) for key in missing)
        self._reach(revision)

    async def follow(self) -> None:
        """Apply changes until the watch breaks. Then `load` again."""

        def apply(events: Sequence[Message]) -> None:
            self._apply([(event.item, event.deleted) for event in events])
            self.on_followed()
            self._reach(events[-1].item.revision)

        await self._etcd.watch(self._prefix, self.revision + 1, apply)

    async def verify(self) -> None:
        """Raise if memory differs from what etcd held at the same revision."""
        await self.catch_up()  # an older revision may have been compacted
        unmatched = self._revisions.copy()
        async for _, items in self._etcd.pages(self._prefix, self.revision, keys_only=True):
            if any(unmatched.pop(item.key, None) != item.revision for item in items):
                break
        else:
            if not unmatched:
                return
        raise EtcdError("this node's memory differs from etcd")

    async def write(self, operations: Iterable[Message], conditions: Iterable[Message] = ()) -> bool:
        """Return once memory has the change, which also shows that the watch works.

        False means that a condition does not hold. What does not fit one transaction is not atomic.
        """
        self._writing_since.append(started := time.monotonic())
        try:
            latest, checks = 0, list(batches(conditions))
            for check in checks[:-1]:
                if await self._etcd.commit((), check) is None:
                    return False
            check = checks[-1] if checks else []
            for batch in batches(operations):
                if (revision := await self._etcd.commit(batch, check)) is None:
                    return False
                latest, check = revision or latest, []
            await self._wait_for(latest)
            self._last_round_trip = time.monotonic() - started
            return True
        finally:
            self._writing_since.remove(started)

    async def catch_up(self) -> None:
        """Return once memory has everything that was written before this call."""
        await self.write([put(self._prefix + b"barrier", b"")])

    async def catch_up_on(self, key: bytes) -> None:
        """The same for one key, which usually takes only a read."""
        if await self._etcd.revision_of(key) != self._revisions.get(key, 0):
            await self.catch_up()

    async def _wait_for(self, revision: int) -> None:
        if revision > self.revision:
            self._waiters.append(waiter := (revision, asyncio.get_running_loop().create_future()))
            try:
                await asyncio.wait_for(waiter[1], 2 * TIMEOUT)
            except TimeoutError:
                raise EtcdError("etcd took a write, but did not report it to this node") from None
            finally:
                self._waiters.remove(waiter)

    def _reach(self, revision: int) -> None:
        self.revision = revision
        for wanted, future in self._waiters:
            if wanted <= revision and not future.done():
                future.set_result(None)

    def _apply(self, items: Iterable[tuple[Message, bool]]) -> None:
        changes: dict[bytes, list[Change]] = {}
        start = len(self._prefix)
        for item, deleted in items:
            key, revision = item.key, item.revision
            section, _, rest = key[start:].partition(b"/")
            if deleted:
                self._revisions.pop(key, None)
                change = Change(rest, None, 0, revision)
            else:
                self._revisions[key] = revision
                change = Change(rest, item.value, item.lease, revision)
            self.bytes_seen += len(key) + len(change.value or b"")
            changes.setdefault(section, []).append(change)
        for section, apply in self._sections.items():
            if section in changes:
                apply(changes[section])
