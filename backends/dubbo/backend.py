"""Services in Dubbo's layout, `<root>/<interface>/<category>/<URL>`."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import unquote_plus

from discovery.backend import skip_record
from discovery.errors import NotRegisteredError, ValidationError
from discovery.model import Registration, ServiceInstance

from .._records import MALFORMED
from ..zookeeper import writing
from ..zookeeper.base import Key, TreeBackend
from ..zookeeper.tree import Tree, node_name
from ..zookeeper.writing import Node
from . import applications, overrides, records
from .applications import Process
from .records import CATEGORIES, CONFIGURATORS, DRAIN, PROVIDERS, Record, category_of, is_drain, tag, tag_in
from .url import ANY, DubboUrl, ServiceKey, java_encode

MAX_URL_LENGTH = 8192
"""A Java client cannot list a directory whose names come to 1 MiB."""

_NOT_INTERFACES = frozenset({"config", "mapping", "metadata"})


class DubboBackend(TreeBackend):
    default_root = "/dubbo"
    containers = False

    # Reading

    def _read_services(self, tree: Tree) -> Iterable[str]:
        listed, mapped = tree.children(self._root, f"{self._root}/mapping")
        interfaces = {unquote_plus(name) for name in listed - _NOT_INTERFACES} | mapped
        # Read ahead, so that the number of round trips does not grow with the interfaces.
        tree.children(*(self._directory(each, category) for each in interfaces for category in CATEGORIES))
        mappings = tree.data([self._mapping(each) for each in interfaces], applications.read_mapping)
        providing = {application for mapping in mappings for application in mapping or ()}
        tree.children(*map(self._application, providing))
        keys = {record.key for each in interfaces for _, record in self._records(tree, each)}
        names = {str(key) for key in keys if ANY not in key and "," not in key.group}
        return names.union(application for application in providing if self._processes(tree, application))

    def _read_instances(self, tree: Tree, service_id: str) -> Mapping[str, ServiceInstance]:
        wanted = ServiceKey.parse(service_id)
        processes = self._processes(tree, service_id) if service_id == wanted.interface else []
        instances = [process.instance for process in processes]
        providers: defaultdict[ServiceKey, list[Record]] = defaultdict(list)
        rules: defaultdict[ServiceKey, list[DubboUrl]] = defaultdict(list)
        for category, record in self._records(tree, wanted.interface):
            if not wanted.covers(record.key):
                continue
            if category == PROVIDERS:
                providers[record.key].append(record)
            elif DRAIN not in record.url.parameters:  # a drain shows in its provider's status
                instances.append(record.instance)
            if category == CONFIGURATORS:
                rules[record.key].append(record.url)
        for key, group in providers.items():
            configured = self._configured(tree, key, group)
            instances += [record.instance for record in configured]
            if configured or rules[key]:
                instances += map(
                    overrides.Overrides(rules[key], [each.url for each in configured]).apply, group
                )
            else:
                instances += [record.instance for record in group]
        return {instance.instance_id: instance for instance in instances}

    def _records(self, tree: Tree, interface: str) -> Iterator[tuple[str, Record]]:
        """Everything about an interface, of every group and version, with its category."""
        if not interface or interface in _NOT_INTERFACES:
            return
        tree.children(*(self._directory(interface, category) for category in CATEGORIES))
        addresses = set()
        for category in CATEGORIES:
            read = functools.partial(records.read, category)
            for record in tree.names(self._directory(interface, category), read):
                if category == PROVIDERS:
                    addresses.add((record.url.host, record.url.port))
                yield category, record
        # Most providers register at both levels, and the interface's entry says more.
        urls = [url for url in self._mapped(tree, interface) if (url.host, url.port) not in addresses]
        yield from ((PROVIDERS, record) for record in _to_records(PROVIDERS, urls))

    def _mapped(self, tree: Tree, interface: str) -> Iterator[DubboUrl]:
        (mapping,) = tree.data([self._mapping(interface)], applications.read_mapping)
        for application in mapping or ():
            for process in self._processes(tree, application):
                exports = None
                if process.revision:
                    path = f"{self._root}/metadata/{node_name(application)}/{node_name(process.revision)}"
                    if not (exports := tree.data([path], applications.read_exports)[0]):
                        continue
                yield from applications.providers_in(process, exports, interface)

    def _processes(self, tree: Tree, application: str) -> list[Process]:
        read = functools.partial(applications.read_process, application)
        return tree.entries(self._application(application), read)

    def _configured(self, tree: Tree, key: ServiceKey, providers: Sequence[Record]) -> list[Record]:
        """The configuration centre's rules: the applications', and then the service's."""
        names = sorted({record.url.parameters.get("application", "") for record in providers} - {""})
        names.append(f"{key.interface}:{key.version}:{key.group}")
        paths = [f"{self._root}/config/dubbo/{node_name(name)}.configurators" for name in names]
        documents = filter(None, tree.data(paths, overrides.read_document))
        return _to_records(
            CONFIGURATORS, (url for each in documents for url in overrides.rules_in(each, key))
        )

    # Writing

    def check(self, registration: Registration) -> None:
        key = ServiceKey.parse(name := registration.service_id)
        if str(key) != name or not key.interface or key.interface in _NOT_INTERFACES:
            raise ValidationError(
                "service_id must be [group/]interface[:version], and its interface none of "
                f"{', '.join(sorted(_NOT_INTERFACES))}; got {name!r}"
            )
        length = len(records.to_url(registration, self.settings.name).node_name)
        if length > MAX_URL_LENGTH:
            raise ValidationError(
                f"metadata makes a Dubbo URL of {length} characters; the limit is {MAX_URL_LENGTH}"
            )

    def _nodes(self, registrations: Sequence[Registration], drained: set[Key]) -> list[Node]:
        nodes = []
        found = self._find(Tree(self._link.open()), registrations)
        for each, paths in zip(registrations, found, strict=True):
            # The name carries the whole record, so any change makes a new node.
            url = records.to_url(each, self.settings.name, each.key in drained)
            path = f"{self._directory_of(each, category_of(each))}/{url.node_name}"
            earlier = {*paths, self._held.get(each.key, path)} - {path}
            nodes.append(Node(path, each.host.encode(), each.ephemeral, tuple(earlier)))
        return nodes

    def _paths(self, registrations: Sequence[Registration]) -> list[str]:
        return [path for paths in self._find(Tree(self._link.open()), registrations) for path in paths]

    def _listed(self, tree: Tree, registrations: Sequence[Registration]) -> set[Key]:
        found = self._find(tree, registrations)
        return {each.key for each, paths in zip(registrations, found, strict=True) if paths}

    def _drained(self, tree: Tree, registrations: Sequence[Registration]) -> set[Key]:
        listings = tree.children(*{self._directory_of(each, CONFIGURATORS) for each in registrations})
        tags = {tag_in(name) for names in listings for name in names if is_drain(name)}
        return {each.key for each in registrations if tags and tag(*each.key) in tags}

    def _find(self, tree: Tree, registrations: Sequence[Registration]) -> list[list[str]]:
        """For each registration, the nodes that stand for it, whichever process wrote them."""
        directories = list({self._directory_of(each, category_of(each)) for each in registrations})
        tagged: dict[str, list[str]] = {tag(*each.key): [] for each in registrations}
        for directory, names in zip(directories, tree.children(*directories), strict=True):
            for name in names:
                if tag_in(name) in tagged and not is_drain(name):
                    tagged[tag_in(name)].append(f"{directory}/{name}")
        return [tagged[tag(*each.key)] for each in registrations]

    def set_drained(self, service_id: str, instance_id: str, drained: bool) -> None:
        tree = Tree(self._link.open())
        wanted = ServiceKey.parse(service_id)
        directory = self._directory(wanted.interface, CONFIGURATORS)
        found = [pair for pair in self._records(tree, wanted.interface) if wanted.covers(pair[1].key)]
        if not drained:
            rules = [
                f"{directory}/{record.url.node_name}"
                for category, record in found
                if category == CONFIGURATORS
                and record.url.parameters.get(DRAIN) == tag(str(record.key), instance_id)
            ]
            if rules:
                return writing.remove(tree.connection, rules)
        for category, record in found:
            if category == PROVIDERS and record.instance.instance_id == instance_id:
                if not drained:
                    return None
                rule = Node(f"{directory}/{records.drain_rule(record).node_name}")
                return self._put_drain(tree.connection, rule, like=self._root)
        raise NotRegisteredError(f"{service_id!r} has no provider {instance_id!r}")

    # Paths

    def _directory(self, interface: str, category: str) -> str:
        return f"{self._root}/{node_name(java_encode(interface))}/{category}"

    def _directory_of(self, registration: Registration, category: str) -> str:
        return self._directory(ServiceKey.parse(registration.service_id).interface, category)

    def _mapping(self, interface: str) -> str:
        return f"{self._root}/mapping/{node_name(interface)}"

    def _application(self, name: str) -> str:
        return f"{self._base}/services/{node_name(name)}"


def _to_records(category: str, urls: Iterable[DubboUrl]) -> list[Record]:
    found = []
    for url in urls:
        try:
            found.append(records.to_record(category, url))
        except MALFORMED as problem:
            skip_record(f"{url.key} at {url.address}", problem)
    return found
