"""What the layouts of Curator and Dubbo share: the link, watches, and keeping this process's nodes alive."""

import contextlib
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, TypeVar

import msgspec
from kazoo.protocol.serialization import GetACL
from kazoo.security import CREATOR_ALL_ACL, OPEN_ACL_UNSAFE, READ_ACL_UNSAFE

from discovery.backend import Backend, Cancel, Sink
from discovery.errors import AuthError, ConfigurationError
from discovery.model import DEFAULT_NAMESPACE, Registration, ServiceInstance
from discovery.scheduler import Scheduler
from discovery.settings import Settings
from discovery.url import RegistryUrl

from . import writing
from .connection import Connection, Link
from .tree import Tree, Watch, node_name
from .writing import Node

T = TypeVar("T")
Key = tuple[str, str]

_ACLS = {"private": CREATOR_ALL_ACL, "readable": CREATOR_ALL_ACL + READ_ACL_UNSAFE, "open": OPEN_ACL_UNSAFE}


class Options(msgspec.Struct):
    root: str = ""
    session_timeout: Annotated[float, msgspec.Meta(ge=0.1, le=3600)] = 6.0
    acl: Literal["private", "readable", "open"] | None = None


class TreeBackend(Backend):
    """A subclass says where its records are and what they look like."""

    default_root: ClassVar[str]
    containers: ClassVar[bool]
    """Whether the server removes an entry's directory once it is empty."""

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        super().__init__(url, settings)
        options = url.parse_options(Options)
        if options.acl not in (None, "open") and not url.username:
            raise ConfigurationError(f"url {url} has acl={options.acl}, which needs a username and password")
        namespace = "" if url.namespace == DEFAULT_NAMESPACE else f"/namespaces/{url.namespace}"
        self._base = _checked_path(url, url.path + namespace)
        self._root = self._base + (_checked_path(url, options.root) or self.default_root)
        self._acl = _ACLS[options.acl or ("private" if url.username else "open")]
        self._link = Link(url, settings.timeout, options.session_timeout, lambda: self.on_reset())
        self._scheduler = Scheduler("zookeeper-watch", max_threads=4)
        self._held: dict[Key, str] = {}
        self._shown_drained: set[Key] = set()
        self._sessions: set[int] = set()
        self._own_tree: Tree | None = None
        self._own_tree_lock = threading.Lock()

    @abstractmethod
    def _read_instances(self, tree: Tree, service_id: str) -> Mapping[str, ServiceInstance]:
        """The service's instances by id, in a new mapping."""

    @abstractmethod
    def _read_services(self, tree: Tree) -> Iterable[str]: ...

    @abstractmethod
    def _nodes(self, registrations: Sequence[Registration], drained: set[Key]) -> list[Node]:
        """The node that each registration should have. It shows a drain too, for the sake of Java callers."""

    @abstractmethod
    def _paths(self, registrations: Sequence[Registration]) -> list[str]:
        """Every node that may stand for one of the registrations."""

    @abstractmethod
    def _listed(self, tree: Tree, registrations: Sequence[Registration]) -> set[Key]:
        """Those that have a node, even another process's: two that share an id must not fight over it."""

    @abstractmethod
    def _drained(self, tree: Tree, registrations: Sequence[Registration]) -> set[Key]: ...

    # Reading

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        return list(self._read_instances(Tree(self._link.open()), service_id).values())

    def get_services(self) -> Sequence[str]:
        return list(self._read_services(Tree(self._link.open())))

    def watch(self, service_id: str, sink: Sink[ServiceInstance]) -> Cancel:
        return self._watch(lambda tree: self._read_instances(tree, service_id), sink)

    def watch_services(self, sink: Sink[str]) -> Cancel:
        return self._watch(lambda tree: {name: name for name in self._read_services(tree)}, sink)

    def _watch(self, read: Callable[[Tree], Mapping[str, T]], sink: Sink[T]) -> Cancel:
        watch = Watch(self._link.open(), self._scheduler, read, sink)
        watch.report()
        return watch.close

    @contextlib.contextmanager
    def _watched_tree(self) -> Iterator[Tree]:
        """For what writes and renewals ask again and again: it costs no request until the answer changes."""
        connection = self._link.open()
        with self._own_tree_lock:
            if not self._own_tree or self._own_tree.connection is not connection:
                self._own_tree = Tree(connection, watching=True)
            self._own_tree.refresh()
            yield self._own_tree

    # Writing

    def register(self, registration: Registration) -> None:
        self.register_all([registration])

    def register_all(self, registrations: Iterable[Registration]) -> None:
        if not (registrations := list(registrations)):
            return
        with self._watched_tree() as tree:
            connection, drained = tree.connection, self._drained(tree, registrations)
        nodes = self._nodes(registrations, drained)
        likely = {path for node in nodes for path in node.replaces}
        likely.update(self._held[each.key] for each in registrations if each.key in self._held)
        self._sessions.add(connection.session_id)
        writing.put(connection, nodes, self._acl, containers=self.containers, likely=likely)
        self._held.update((each.key, node.path) for each, node in zip(registrations, nodes, strict=True))
        self._shown_drained.difference_update(each.key for each in registrations)
        self._shown_drained.update(drained)

    def renew(self, registrations: Sequence[Registration]) -> Iterable[Registration]:
        """kazoo keeps the session alive. This finds nodes that were deleted, or that do not show a drain."""
        with self._watched_tree() as tree:
            listed = self._listed(tree, registrations)
            outdated = self._drained(tree, registrations) ^ self._shown_drained
        return [each for each in registrations if each.key not in listed or each.key in outdated]

    def deregister(self, registration: Registration) -> None:
        self.deregister_all([registration])

    def deregister_all(self, registrations: Sequence[Registration]) -> None:
        if registrations:
            writing.remove(self._link.open(), self._paths(registrations), self._sessions)
        for registration in registrations:
            self._held.pop(registration.key, None)
            self._shown_drained.discard(registration.key)

    def _put_drain(self, connection: Connection, drain: Node, like: str) -> None:
        """It takes the ACL of the directory `like`: whoever may read a service must see its drains."""
        ((acl, _),) = connection.call([GetACL(like)])
        if any(each.id.scheme == "digest" and each.id.id.endswith(":x") for each in acl):
            # The server masks passwords from all but an admin, and a copy would let nobody in.
            raise AuthError(f"{self.url}: a drain needs the ADMIN permission on {like}")
        writing.put(connection, [drain], acl, containers=self.containers)

    def close(self) -> None:
        self._scheduler.stop()
        self._link.close()
        self._scheduler.close()

    def abandon(self) -> None:
        self._link.abandon()


def _checked_path(url: RegistryUrl, path: str) -> str:
    names = [name for name in path.split("/") if name]
    if any(node_name(name) != name for name in names):
        raise ConfigurationError(f"url {url} names {path!r}, which is not a valid ZooKeeper path")
    return "".join(f"/{name}" for name in names)
