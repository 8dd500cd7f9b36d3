"""Keeps an agent's own outage from taking live instances away from callers. No I/O, no clock.

When an agent thaws or restarts, every TTL on it has run out, and stays so until each app's next heartbeat.
While it is away, its node's `serfHealth` fails. Neither says anything about the apps.
"""

from discovery.model import ServiceInstance, Status

from .records import Entry, instances

HEARTBEAT_GRACE_SECONDS = 4.0


class Grace:
    """For one service: an instance that was callable and has merely fallen silent stays so for a while."""

    def __init__(self, node_seconds: float) -> None:
        self._node_seconds = node_seconds
        # By node too: the copy that an instance left behind on another agent has earned nothing.
        self._callable: set[tuple[str, str]] = set()
        self._ends: dict[tuple[str, str], float] = {}

    def apply(self, entries: dict[str, Entry], now: float) -> tuple[list[ServiceInstance], float | None]:
        """The instances, and when the first of those that were spared will be so no longer."""
        shown, ends, callable_now = [], {}, set()
        for instance, entry in zip(instances(entries), entries.values(), strict=True):
            key = entry.node.name, entry.service.id
            if entry.silent and key in self._callable:
                seconds = self._node_seconds
                if "serfHealth" not in entry.silent:
                    seconds = min(seconds, HEARTBEAT_GRACE_SECONDS)
                if now < (end := self._ends.get(key, now + seconds)):
                    ends[key] = end
                    instance = instance.replace(status=Status.UP)
            if instance.status is Status.UP:
                callable_now.add(key)
            shown.append(instance)
        self._ends, self._callable = ends, callable_now
        return shown, min(ends.values(), default=None)

    def restart(self) -> None:
        """The registry was out of reach, and only time with a working one counts."""
        self._ends = {}

    def __bool__(self) -> bool:
        return bool(self._callable)
