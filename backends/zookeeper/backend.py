"""Services in Curator's layout, `<root>/<service>/<id>`, where Spring Cloud looks for them."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from urllib.parse import unquote

from kazoo.exceptions import BadVersionError, NoAuthError, NoNodeError
from kazoo.protocol.serialization import Exists, SetData

from discovery.errors import NotRegisteredError, ValidationError
from discovery.model import Registration, ServiceInstance, Status
from discovery.settings import Settings
from discovery.url import RegistryUrl

from .._records import MALFORMED
from . import curator, writing
from .base import Key, TreeBackend
from .curator import entry_name
from .tree import Tree, node_name
from .writing import Node


class ZookeeperBackend(TreeBackend):
    default_root = "/services"
    containers = True

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        super().__init__(url, settings)
        # Beside the root: Spring would take anything inside it for a service or an instance.
        self._drains_root = f"{self._root}-drained-v1"
        self._started_at = int(time.time() * 1000)

    # Reading

    def get_services(self) -> Sequence[str]:
        """Those with instances: the server takes a minute to remove an empty directory."""
        names = super().get_services()
        stats = self._link.open().call([Exists(self._directory(name), None) for name in names], NoAuthError)
        return [name for name, stat in zip(names, stats, strict=True) if getattr(stat, "numChildren", 0)]

    def _read_services(self, tree: Tree) -> Iterable[str]:
        return [name.replace("%2F", "/") for name in tree.children(self._root)[0]]

    def _read_instances(self, tree: Tree, service_id: str) -> Mapping[str, ServiceInstance]:
        directories = self._directories(service_id)
        drained, *_ = tree.children(self._drains(service_id), *directories)
        decode = functools.partial(curator.decode, service_id)
        instances = {
            instance.instance_id: instance
            for directory in directories
            for instance in tree.entries(directory, decode)
        }
        for name in drained:
            if instance := instances.get(instance_id := unquote(name)):
                instances[instance_id] = instance.replace(status=Status.OUT_OF_SERVICE)
        return instances

    def get_status(self, registration: Registration) -> Status:
        name, instance_id = registration.key
        entry, drain = self._path(name, instance_id), f"{self._drains(name)}/{entry_name(instance_id)}"
        found = writing.read(self._link.open(), [entry, drain])
        try:
            status = curator.decode(name, entry_name(instance_id), found[entry][0]).status
        except (KeyError, *MALFORMED):
            return Status.UNKNOWN
        return Status.OUT_OF_SERVICE if drain in found else status

    # Writing

    def check(self, registration: Registration) -> None:
        for key in curator.RESERVED_KEYS.intersection(registration.metadata):
            raise ValidationError(f"the metadata key {key!r} is reserved on ZooKeeper")

    def register_all(self, registrations: Iterable[Registration]) -> None:
        if self.url.username and not self._held:
            # Whoever makes a protected root protects its drains too, or anyone could make that directory.
            connection = self._link.open()
            if connection.call([Exists(self._root, None)], NoAuthError) == [None]:
                roots = [Node(self._root), Node(self._drains_root)]
                writing.put(connection, roots, self._acl, containers=False)
        super().register_all(registrations)

    def _nodes(self, registrations: Sequence[Registration], drained: set[Key]) -> list[Node]:
        return [
            Node(
                self._path(*each.key),
                curator.encode(each, self._started_at, each.key in drained),
                each.ephemeral,
            )
            for each in registrations
        ]

    def _paths(self, registrations: Sequence[Registration]) -> list[str]:
        return [self._path(*each.key) for each in registrations]

    def _listed(self, tree: Tree, registrations: Sequence[Registration]) -> set[Key]:
        return _named_in(tree, self._directory, registrations)

    def _drained(self, tree: Tree, registrations: Sequence[Registration]) -> set[Key]:
        return _named_in(tree, self._drains, registrations)

    def set_drained(self, service_id: str, instance_id: str, drained: bool) -> None:
        connection = self._link.open()
        marker = f"{self._drains(service_id)}/{entry_name(instance_id)}"
        paths = [f"{directory}/{entry_name(instance_id)}" for directory in self._directories(service_id)]
        entries = writing.read(connection, paths) if instance_id else {}
        if not entries and (drained or not instance_id or not writing.read(connection, [marker])):
            raise NotRegisteredError(f"{service_id!r} has no instance {instance_id!r}")
        if drained:
            self._put_drain(connection, Node(marker), like=next(iter(entries)).rpartition("/")[0])
        else:
            writing.remove(connection, [marker])
        # Spring's callers read only the entry. If its owner has just rewritten it, that version stands.
        changes = [
            SetData(path, curator.with_drain(data, drained), stat.version)
            for path, (data, stat) in entries.items()
        ]
        connection.call(changes, NoNodeError, BadVersionError)

    # Paths

    def _directory(self, service_id: str) -> str:
        return f"{self._root}/{node_name(service_id)}"

    def _directories(self, service_id: str) -> list[str]:
        """Curator nests a name that has a slash. We only read there: it breaks the outer name's lookups."""
        parts = service_id.split("/")
        nested = ["/".join([self._root, *map(node_name, parts)])] if len(parts) > 1 and all(parts) else []
        return [*nested, self._directory(service_id)]

    def _path(self, service_id: str, instance_id: str) -> str:
        return f"{self._directory(service_id)}/{entry_name(instance_id)}"

    def _drains(self, service_id: str) -> str:
        return f"{self._drains_root}/{node_name(service_id)}"


def _named_in(tree: Tree, directory: Callable[[str], str], registrations: Sequence[Registration]) -> set[Key]:
    """The registrations that have a node in their service's `directory`."""
    services = list({each.service_id for each in registrations})
    listings = dict(zip(services, tree.children(*map(directory, services)), strict=True))
    return {
        each.key
        for each in registrations
        if (names := listings[each.service_id]) and entry_name(each.instance_id) in names
    }
