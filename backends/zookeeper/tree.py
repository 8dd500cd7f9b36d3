"""Reading nodes, once or for as long as they are watched."""

import re
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from kazoo.exceptions import NoAuthError, NoNodeError
from kazoo.protocol.serialization import Exists, GetChildren, GetData

from discovery.backend import Sink, skip_record
from discovery.errors import DiscoveryError
from discovery.scheduler import Scheduler

from .._records import MALFORMED
from .connection import Connection

T = TypeVar("T")

_FORBIDDEN = re.compile(r"[/\x00-\x1f\x7f-\x9f\ud800-\uf8ff\ufff0-\U0010ffff]|\A\.(?=\.?\Z)")


def node_name(text: str) -> str:
    """The text, with only what ZooKeeper forbids in a name percent-encoded."""
    return _FORBIDDEN.sub(lambda found: quote(found[0], "", errors="surrogatepass").replace(".", "%2E"), text)


class Tree:
    """Remembers what it has read. If it watches, `refresh` forgets what has changed since.

    It is for one thread at a time. A parser raises `ValueError` for a malformed node, which is then skipped,
    and returns None for one that is of no interest.
    """

    def __init__(self, connection: Connection, *, watching: bool = False) -> None:
        self.connection = connection
        self._watcher = connection.watcher if watching else None
        self._observed: set[str] = set()
        self._touched: deque[str] = deque()
        self._children: dict[str, frozenset[str]] = {}
        self._data: dict[str, Any] = {}
        self._entries: dict[str, dict[str, Any]] = {}
        self._names: dict[str, tuple[frozenset[str], dict[str, Any]]] = {}

    def children(self, *directories: str) -> list[frozenset[str]]:
        """The names in each directory. One that does not exist is empty."""
        for path, names in self._fetch(GetChildren, directories, self._children):
            self._children[path] = frozenset(names or ())
        return [self._children[directory] for directory in directories]

    def data(self, paths: Sequence[str], parse: Callable[[bytes], T]) -> list[T | None]:
        """What each node holds, if it exists."""
        for path, found in self._fetch(GetData, paths, self._data):
            self._data[path] = _parse(path, parse, found[0]) if found and found[0] else None
        return [self._data[path] for path in paths]

    def entries(self, directory: str, parse: Callable[[str, bytes], T | None]) -> list[T]:
        """What the directory's children hold. Only those that are new or have changed are read."""
        (names,) = self.children(directory)
        known = self._entries.setdefault(directory, {})
        for name in known.keys() - names:
            del known[name]
        unread = sorted(names.difference(known))
        requests = [GetData(f"{directory}/{name}", self._watcher) for name in unread]
        answers = self.connection.call(requests, NoNodeError, NoAuthError)
        for name, request, answer in zip(unread, requests, answers, strict=True):
            if isinstance(answer, NoAuthError):
                skip_record(request.path, "its ACL does not let this client read it")
            elif not isinstance(answer, NoNodeError):
                known[name] = _parse(request.path, parse, name, answer[0] or b"")
        return list(filter(None, known.values()))

    def names(self, directory: str, parse: Callable[[str], T | None]) -> list[T]:
        """What the names of the directory's children say. Each is parsed once."""
        (names,) = self.children(directory)
        parsed, known = self._names.get(directory) or (frozenset(), {})
        if parsed is not names:
            for name in parsed - names:
                del known[name]
            for name in sorted(names - parsed):
                known[name] = _parse(f"{directory}/{name}", parse, name)
            self._names[directory] = names, known
        return list(filter(None, known.values()))

    def refresh(self) -> None:
        while self._touched:
            path = self._touched.popleft()
            directory, _, name = path.rpartition("/")
            self._children.pop(path, None)
            self._data.pop(path, None)
            self._entries.get(directory, {}).pop(name, None)

    def touch(self, path: str) -> None:
        self._touched.append(path)

    def fail(self, error: DiscoveryError) -> None:
        """The next read raises."""

    def close(self) -> None:
        for path in tuple(self._observed):
            self.connection.ignore(path, self)

    def _fetch(self, read: Any, paths: Sequence[str], known: Mapping[str, object]) -> list[tuple[str, Any]]:
        unread = list({path for path in paths if path not in known})
        requests = [read(path, self._watcher) for path in unread]
        if self._watcher:
            for path in unread:
                self._observed.add(path)
                self.connection.observe(path, self)
            # Only `exists` can watch a missing node. It goes first, so that no creation is missed.
            requests[:0] = [Exists(path, self._watcher) for path in unread]
        answers = self.connection.call(requests, NoNodeError)[-len(unread) :]
        return [
            (path, None if isinstance(answer, NoNodeError) else answer)
            for path, answer in zip(unread, answers, strict=True)
        ]


class Watch(Tree, Generic[T]):
    """Runs `read` again whenever something that it read changes, and reports the difference."""

    def __init__(
        self,
        connection: Connection,
        scheduler: Scheduler,
        read: Callable[[Tree], Mapping[str, T]],
        sink: Sink[T],
    ) -> None:
        super().__init__(connection, watching=True)
        self._scheduler, self._read, self._sink = scheduler, read, sink
        self._lock = threading.Lock()
        self._reported: Mapping[str, T] | None = None
        self._due = True
        self._closed = False

    def touch(self, path: str) -> None:
        super().touch(path)
        if not self._due:
            self._due = True
            self._scheduler.call_soon(self.report)

    def fail(self, error: DiscoveryError) -> None:
        if not self._closed:
            self.close()
            self._sink.fail(error)

    def close(self) -> None:
        self._closed = True
        super().close()

    def report(self) -> None:
        with self._lock:
            self._due = False
            try:
                if not self._closed:
                    self.refresh()
                    self._send(self._read(self))
            except DiscoveryError as error:
                self.fail(error)
            if self._closed:
                self.close()  # again: the read may have observed more

    def _send(self, items: Mapping[str, T]) -> None:
        before, self._reported = self._reported, items
        if self._closed:
            return
        if before is None:
            self._sink.replace(items.values())
            return
        changed = [
            item for key, item in items.items() if (old := before.get(key)) is not item and old != item
        ]
        if (removed := before.keys() - items.keys()) or changed:
            self._sink.update(changed, removed)


def _parse(path: str, parse: Callable[..., T], *arguments: object) -> T | None:
    try:
        return parse(*arguments)
    except MALFORMED as problem:
        skip_record(path, problem)
        return None
