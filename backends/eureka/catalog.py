"""This process's copy of the registry. No I/O, no clock, no lock."""

from collections import Counter
from collections.abc import Iterable, Sequence

from discovery.model import ServiceInstance

from .records import Entry, Key

_DELETED = "DELETED"


class Changes:
    """What one fetch changed, by the services' names in lower case."""

    def __init__(self) -> None:
        self.written: dict[str, dict[Key, Entry]] = {}
        self.removed: dict[str, set[str]] = {}
        self.lost: set[str] = set()
        """Services that lack an instance whose removal the server never reported: it has lost its data."""

    def __bool__(self) -> bool:
        return bool(self.written or self.removed or self.lost)


class Catalog:
    def __init__(self) -> None:
        self._entries: dict[Key, Entry] = {}
        self._services: dict[str, dict[Key, Entry]] = {}
        self._statuses: Counter[str] = Counter()
        self._departed: dict[str, set[str]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def hash(self) -> str:
        """Eureka's check of a copy: how many instances have each status."""
        return "".join(f"{status}_{count}_" for status, count in sorted(self._statuses.items()) if count)

    def names(self) -> list[str]:
        spellings = (
            next((entry.names[name] for entry in entries.values() if not entry.left), None)
            for name, entries in self._services.items()
        )
        return list(filter(None, spellings))

    def entries(self, name: str) -> Iterable[Entry]:
        return self._services.get(name, {}).values()

    def instances(self, name: str) -> list[ServiceInstance]:
        return [instance for entry in self.entries(name) if (instance := entry.to_instance(name))]

    def departed(self, name: str) -> set[str]:
        """The ids that the server says were removed in the last few minutes."""
        return self._departed.get(name, set())

    def apply(self, delta: Sequence[Entry], changes: Changes) -> None:
        self._departed = {}
        for entry in delta:
            if entry.action_type == _DELETED:
                self._remove(entry.key, changes)
            else:
                self._put(entry, changes)
            if entry.action_type == _DELETED or entry.left:
                for name in entry.names:
                    self._departed.setdefault(name, set()).add(entry.id)
                    changes.removed.setdefault(name, set()).add(entry.id)

    def replace(self, everything: Iterable[Entry], delta: Sequence[Entry], changes: Changes) -> None:
        """The server caches the two lists apart, so either may be the newer."""
        listed = {entry.key: entry for entry in everything}
        newer = [
            entry
            for entry in delta
            if entry.key not in listed
            or entry.last_updated_timestamp >= listed[entry.key].last_updated_timestamp
        ]
        explained = {entry.key for entry in newer}
        for key in self._entries.keys() - listed.keys() - explained:
            changes.lost.update(self._entries[key].names)
            self._remove(key, changes)
        for key, entry in listed.items():
            if key not in explained:
                self._put(entry, changes)
        self.apply(newer, changes)

    def _put(self, entry: Entry, changes: Changes) -> None:
        key = entry.key
        if self._entries.get(key) == entry:
            return
        self._remove(key, changes)
        self._entries[key] = entry
        self._statuses[entry.status] += 1
        for name in entry.names:
            self._services.setdefault(name, {})[key] = entry
            changes.written.setdefault(name, {})[key] = entry

    def _remove(self, key: Key, changes: Changes) -> None:
        if entry := self._entries.pop(key, None):
            self._statuses[entry.status] -= 1
            for name in entry.names:
                del self._services[name][key]
                if not self._services[name]:
                    del self._services[name]
                changes.written.get(name, {}).pop(key, None)
                changes.removed.setdefault(name, set()).add(entry.id)
