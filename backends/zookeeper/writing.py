"""Writing nodes, in as few round trips and transactions as their number allows."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kazoo import exceptions
from kazoo.exceptions import BadVersionError, NodeExistsError, NoNodeError
from kazoo.protocol.serialization import Create, Delete, Exists, GetData, SetData, Transaction

from discovery.errors import RegistryUnavailableError

from .connection import Connection

_PERSISTENT, _EPHEMERAL, _CONTAINER = 0, 1, 4
_ANY_VERSION = -1
_TRANSACTION_BYTES = 128 * 1024  # a server drops the connection over a request of 1 MiB
_OPERATION_BYTES = 256
_ROUNDS = 5

_RACES = (NoNodeError, NodeExistsError, BadVersionError)
_BYSTANDERS = (exceptions.RolledBackError, exceptions.RuntimeInconsistency)


class Node(NamedTuple):
    path: str
    data: bytes = b""
    ephemeral: bool = False
    replaces: tuple[str, ...] = ()
    """Other nodes that go in the same step, so that no reader sees both or neither."""


class _CreateContainer(Create):  # type: ignore[misc]
    """A directory that the server removes once it has emptied."""

    type = 19


def put(
    connection: Connection,
    nodes: Sequence[Node],
    acl: list[Any],
    *,
    containers: bool,
    likely: Collection[str] = (),
) -> None:
    """Make each node exist as given, whoever made it before. Only the `likely` paths are looked for first."""
    paths = [path for node in nodes for path in (node.path, *node.replaces) if path in likely]
    for _ in range(_ROUNDS):
        found = read(connection, paths)
        plans = {node: list(_plan(node, found, connection.session_id, acl)) for node in nodes}
        if not (nodes := _commit(connection, plans)):
            return
        _make_parents(connection, [node.path for node in nodes], acl, containers)
        paths = [path for node in nodes for path in (node.path, *node.replaces)]
    raise RegistryUnavailableError(f"another client keeps changing {nodes[0].path}")


def remove(connection: Connection, paths: Sequence[str], sessions: Collection[int] = ()) -> None:
    """Remove the nodes that are persistent or belong to `sessions`. Any other is a successor's."""
    stats = connection.call([Exists(path, None) for path in paths])
    plans = {
        Node(path): [Delete(path, _ANY_VERSION)]
        for path, stat in zip(paths, stats, strict=True)
        if stat and (not stat.ephemeralOwner or stat.ephemeralOwner in sessions)
    }
    connection.call([plans[node][0] for node in _commit(connection, plans)], NoNodeError)


def read(connection: Connection, paths: Sequence[str]) -> dict[str, tuple[bytes, Any]]:
    """The data and stat of the nodes that exist."""
    answers = connection.call([GetData(path, None) for path in paths], NoNodeError)
    return {
        path: (bytes(answer[0] or b""), answer[1])
        for path, answer in zip(paths, answers, strict=True)
        if not isinstance(answer, NoNodeError)
    }


def _plan(node: Node, found: dict[str, tuple[bytes, Any]], session_id: int, acl: list[Any]) -> Iterator[Any]:
    yield from (Delete(path, _ANY_VERSION) for path in node.replaces if path in found)
    if node.path in found:
        data, stat = found[node.path]
        if stat.ephemeralOwner == (session_id if node.ephemeral else 0):
            if data != node.data:
                yield SetData(node.path, node.data, stat.version)
            return
        yield Delete(node.path, stat.version)  # an earlier session's, which would take it along when it ends
    yield Create(node.path, node.data, acl, _EPHEMERAL if node.ephemeral else _PERSISTENT)


def _commit(connection: Connection, plans: dict[Node, list[Any]]) -> list[Node]:
    """Return the nodes whose transaction met something other than what was planned for."""
    groups = list(_grouped(node for node, operations in plans.items() if operations))
    transactions = [Transaction([step for node in group for step in plans[node]]) for group in groups]
    failed = []
    for group, transaction, results in zip(groups, transactions, connection.call(transactions), strict=True):
        for operation, result in zip(transaction.operations, results, strict=False):
            if isinstance(result, _RACES):
                failed += group
                break
            if isinstance(result, Exception) and not isinstance(result, _BYSTANDERS):
                raise connection.translate(result, operation.path)
    return failed


def _grouped(nodes: Iterable[Node]) -> Iterator[list[Node]]:
    group: list[Node] = []
    size = 0
    for node in nodes:
        group.append(node)
        size += _OPERATION_BYTES + 2 * len(node.path) + len(node.data) + sum(map(len, node.replaces))
        if size > _TRANSACTION_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _make_parents(connection: Connection, paths: Iterable[str], acl: list[Any], containers: bool) -> None:
    parents = {path.rpartition("/")[0] for path in paths}
    ancestors = {path[:end] for path in parents for end in range(1, len(path)) if path[end] == "/"}
    wanted = sorted((parents | ancestors) - {""})
    stats = connection.call([Exists(path, None) for path in wanted], exceptions.NoAuthError)
    requests = [
        _CreateContainer(path, b"", acl, _CONTAINER)
        if containers and path in parents
        else Create(path, b"", acl, _PERSISTENT)
        for path, stat in zip(wanted, stats, strict=True)
        if stat is None
    ]
    connection.call(requests, *_RACES)
