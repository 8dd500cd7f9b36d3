"""An asyncio client for etcd 3.4 and later: one endpoint at a time, with TLS and a login that is renewed."""

import random
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from typing import Any

from discovery.errors import AuthError, RegistryUnavailableError

from .channel import CallError, Channel, OnReply
from .messages import COMPARE_LEASE, COMPARE_REVISION, pb
from .options import EtcdOptions

Message = Any

CONNECT_TIMEOUT = 2.0
TIMEOUT = 5.0
PAGE = 5000
# etcd takes 128 operations, nested ones included, and 1.5 MiB in a request.
MAX_OPERATIONS = 127
MAX_BYTES = 1_250_000

# A member that is cut off from the others then ends its streams, instead of falling silent.
_NEEDS_LEADER = "hasleader: true"
_LOGIN_OUTDATED = ("invalid auth token", "revision of auth store is old", "user name is empty")
_LOGIN_REFUSED = ("authentication failed", "permission denied", *_LOGIN_OUTDATED)


class EtcdError(RegistryUnavailableError):
    """etcd did not do what was asked, or may not have."""


def put(key: bytes, value: bytes, lease: int = 0) -> Message:
    return pb.Operation(put=pb.Put(key=key, value=value, lease=lease))


def delete(key: bytes) -> Message:
    return pb.Operation(delete=pb.Delete(key=key))


def delete_if_leased(key: bytes, lease: int) -> Message:
    condition = pb.Compare(key=key, target=COMPARE_LEASE, lease=lease)
    return pb.Operation(txn=pb.Txn(conditions=[condition], operations=[delete(key)]))


def unchanged(key: bytes, revision: int) -> Message:
    """A condition for `commit`: the key was last written at `revision`; with 0, it is absent."""
    return pb.Compare(key=key, target=COMPARE_REVISION, revision=revision)


def batches(operations: Iterable[Message]) -> Iterator[list[Message]]:
    """Split operations into transactions that fit etcd's default limits."""
    batch: list[Message] = []
    size = 0
    for operation in operations:
        length = operation.ByteSize()
        if batch and (len(batch) == MAX_OPERATIONS or size + length > MAX_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(operation)
        size += length
    if batch:
        yield batch


class Etcd:
    """Calls raise `EtcdError` or `AuthError`. After one, `connect` moves on to the next endpoint."""

    def __init__(self, options: EtcdOptions) -> None:
        self._url = options.url
        self._endpoints = random.sample(options.endpoints, len(options.endpoints))
        self._channel: Channel | None = None

    @property
    def endpoint(self) -> str:
        return self._endpoints[0]

    async def connect(self) -> None:
        await self.close()
        self._endpoints.append(self._endpoints.pop(0))
        self._channel = Channel(self.endpoint, self._url)
        self._channel.metadata = (_NEEDS_LEADER,)
        if self._url.username:
            await self._log_in(CONNECT_TIMEOUT)
        else:
            await self._call("Lease/LeaseTimeToLive", pb.Lease(), pb.LeaseReply, CONNECT_TIMEOUT)

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()

    # Keys

    async def commit(self, operations: Sequence[Message], conditions: Sequence[Message] = ()) -> int | None:
        """Return the change's revision; 0 if nothing changed, and None if a condition does not hold."""
        if len(operations) == 1 and not conditions and operations[0].HasField("put"):  # it is quicker
            return int((await self._call("KV/Put", operations[0].put, pb.Reply)).header.revision)
        reply = await self._call("KV/Txn", pb.Txn(conditions=conditions, operations=operations), pb.TxnReply)
        if not reply.succeeded:
            return None
        return int(reply.header.revision) if _changed_anything(reply) else 0

    async def revision_of(self, key: bytes) -> int:
        """When the key was last written; 0 if it is absent."""
        reply = await self._call("KV/Range", pb.Range(key=key, keys_only=True), pb.RangeReply)
        return int(reply.items[0].revision) if reply.items else 0

    async def pages(
        self, prefix: bytes, revision: int = 0, *, keys_only: bool = False
    ) -> AsyncGenerator[tuple[int, Sequence[Message]], None]:
        """Everything under a prefix as of one revision, by default the latest. Yields it with each page."""
        request = pb.Range(key=prefix, end=_end(prefix), limit=PAGE, revision=revision, keys_only=keys_only)
        while True:
            reply = await self._call("KV/Range", request, pb.RangeReply, 6 * TIMEOUT)
            request.revision = request.revision or reply.header.revision
            yield request.revision, reply.items
            if not reply.more:
                return
            request.key = reply.items[-1].key + b"\0"

    async def watch(self, prefix: bytes, revision: int, apply: Callable[[Sequence[Message]], None]) -> None:
        """Apply events from `revision` on, in lists that never split a revision. It ends only by raising."""

        def on_reply(message: bytes) -> None:
            reply = pb.WatchReply.FromString(message)
            if reply.canceled or reply.compacted:
                raise CallError(f"the watch ended: {reply.reason or 'its revision was compacted'}")
            if reply.events:
                apply(reply.events)

        request = pb.Watch(create=pb.WatchCreate(key=prefix, end=_end(prefix), revision=revision))
        raise self._error(await self._send("Watch/Watch", request, on_reply) or "the watch ended")

    async def compact(self, revision: int) -> None:
        await self._call("KV/Compact", pb.Compact(revision=revision), pb.Reply, ignore="has been compacted")

    # Leases

    async def grant(self, lease: int, ttl: int) -> None:
        await self._call("Lease/LeaseGrant", pb.Grant(id=lease, ttl=ttl), pb.Reply, ignore="already exists")

    async def revoke(self, lease: int) -> None:
        await self._call("Lease/LeaseRevoke", pb.Lease(id=lease), pb.Reply, ignore="lease not found")

    async def renew(self, lease: int, timeout: float = TIMEOUT) -> None:
        # etcd declares a stream both ways. One request and its one answer are the same on the wire.
        reply = await self._call("Lease/LeaseKeepAlive", pb.Lease(id=lease), pb.LeaseReply, timeout)
        if reply.ttl <= 0:
            raise self._error("this node's lease has expired")

    async def silence(self, lease: int) -> float:
        """Whole seconds since a lease was last renewed."""
        reply = await self._call("Lease/LeaseTimeToLive", pb.Lease(id=lease), pb.LeaseReply)
        return max(0.0, reply.granted - reply.ttl - 1.0)

    # Calls

    async def _log_in(self, timeout: float) -> None:
        channel = self._channel
        assert channel
        channel.metadata = (_NEEDS_LEADER,)
        request = pb.Login(name=self._url.username, password=self._url.password or "")
        reply = await self._call("Auth/Authenticate", request, pb.LoginReply, timeout, ignore="not enabled")
        if reply.token:
            channel.metadata = (_NEEDS_LEADER, f"token: {reply.token}")

    async def _call(
        self, name: str, request: Message, reply_type: Any, timeout: float = TIMEOUT, ignore: str = "\0"
    ) -> Message:
        may_log_in = bool(self._url.username) and reply_type is not pb.LoginReply
        while True:
            replies: list[bytes] = []
            if not (problem := await self._send(name, request, replies.append, timeout)) and replies:
                return reply_type.FromString(replies[0])
            problem = problem or "it gave no answer"
            if ignore in problem:
                return reply_type()
            if not (may_log_in and any(text in problem for text in _LOGIN_OUTDATED)):
                raise self._error(problem)
            may_log_in = False
            await self._log_in(timeout)

    async def _send(self, name: str, request: Message, on_reply: OnReply, timeout: float = 0.0) -> str | None:
        """Returns what went wrong, if anything did."""
        if not self._channel:
            return "not connected"
        try:
            await self._channel.call(f"/etcdserverpb.{name}", request.SerializeToString(), on_reply, timeout)
        except CallError as error:
            return str(error)
        return None

    def _error(self, problem: str) -> EtcdError | AuthError:
        if any(text in problem for text in _LOGIN_REFUSED):
            return AuthError(f"etcd at {self.endpoint} refused this node's login: {problem}")
        return EtcdError(f"etcd at {self.endpoint}: {problem}")


def _end(prefix: bytes) -> bytes:
    return prefix[:-1] + bytes([prefix[-1] + 1])


def _changed_anything(transaction: Message) -> bool:
    return any(
        reply.HasField("put") or reply.delete.deleted or _changed_anything(reply.txn)
        for reply in transaction.replies
    )
