"""Sends changes to WebSocket subscribers: at once when idle, merged in a burst, and encoded once."""

import asyncio
import struct
from typing import TYPE_CHECKING, Any

import msgspec

from discovery.model import EVERY_SERVICE
from discovery.protocol import Instances, Services
from discovery.server.access import Caller
from discovery.server.events import InstancesChanged, ListingChanged, PolicyChanged, StaleChanged
from discovery.server.state import Registry, ServiceKey, json_list

if TYPE_CHECKING:
    from discovery.server.doors.connection import Connection

# After a round of pushes, the next waits about as long as it took, so a burst cannot take the whole core.
_SECONDS_PER_PUSH = 10e-6
_SECONDS_PER_BYTE = 1e-9
_MAX_REST_SECONDS = 0.25

_encode = msgspec.json.Encoder().encode


def frame(text: bytes) -> bytes:
    """A WebSocket text frame. A server's frames have no mask, so one serves every subscriber."""
    if (size := len(text)) < 126:
        return b"\x81%c%b" % (size, text)
    if size < 65536:
        return struct.pack("!BBH", 0x81, 126, size) + text
    return struct.pack("!BBQ", 0x81, 127, size) + text


class Topic:
    """One service, or the names in a namespace, with its subscribers and what they have yet to hear."""

    __slots__ = ("changed", "current", "joining", "key", "policy_changed")

    def __init__(self, key: ServiceKey) -> None:
        self.key = key
        self.current: set[Connection] = set()
        self.joining: set[Connection] = set()
        """Those that need the whole list: they are new, or fell behind."""
        self.changed: dict[str, None] = {}
        self.policy_changed = False


class Pusher:
    def __init__(self, registry: Registry) -> None:
        self.pushes = 0
        self._registry = registry
        self._loop = asyncio.get_running_loop()
        self._topics: dict[ServiceKey, Topic] = {}
        self._due: dict[Topic, None] = {}
        self._replying: dict[Connection, None] = {}
        self._planned = False
        self._rest_until = 0.0
        registry.bus.on(InstancesChanged, self._on_instances)
        registry.bus.on(PolicyChanged, self._on_policy)
        registry.bus.on(ListingChanged, self._on_listing)
        registry.bus.on(StaleChanged, self._on_stale)

    def join(self, connection: "Connection", key: ServiceKey) -> None:
        topic = self._topics.get(key) or self._topics.setdefault(key, Topic(key))
        topic.current.discard(connection)
        topic.joining.add(connection)
        self._mark(topic)

    def leave(self, connection: "Connection", key: ServiceKey) -> None:
        connection.behind.discard(key)
        if topic := self._topics.get(key):
            topic.current.discard(connection)
            topic.joining.discard(connection)
            if not topic.current and not topic.joining:
                del self._topics[key]

    def reply(self, connection: "Connection") -> None:
        """Send its replies, behind any push that it is owed: a client reads its own writes."""
        if not self._planned:
            connection.send_replies()
            return
        self.hurry()
        self._replying[connection] = None

    def hurry(self) -> None:
        """Let the first change of a round leave at once. The rest, and replies, follow on the next turn."""
        if self._due and not self._replying and not self._resting():
            self._push()

    def _on_instances(self, event: InstancesChanged) -> None:
        if topic := self._topics.get(event.service.key):
            topic.changed.update(dict.fromkeys(event.ids))
            self._mark(topic)

    def _on_policy(self, event: PolicyChanged) -> None:
        if topic := self._topics.get(event.service.key):
            topic.policy_changed = True
            self._mark(topic)

    def _on_listing(self, event: ListingChanged) -> None:
        if topic := self._topics.get((event.service.namespace, EVERY_SERVICE)):
            topic.changed[event.service.name] = None
            self._mark(topic)

    def _on_stale(self, event: StaleChanged) -> None:
        for topic in self._topics.values():
            self._mark(topic)
            topic.policy_changed = True

    def _mark(self, topic: Topic) -> None:
        self._due[topic] = None
        if not self._planned:
            self._planned = True
            if rest := self._resting():
                self._loop.call_later(rest, self._finish_round)
            else:
                self._loop.call_soon(self._finish_round)

    def _resting(self) -> float:
        """Seconds until the next round may start; timers cannot measure less than a millisecond."""
        rest = self._rest_until - self._loop.time()
        return rest if rest >= 0.001 else 0.0

    def _finish_round(self) -> None:
        replying, self._replying, self._planned = self._replying, {}, False
        if self._due:
            self._push()
        for connection in replying:
            connection.send_replies()

    def _push(self) -> None:
        due, self._due, cost = self._due, {}, 0.0
        for topic in due:
            if topic.changed or topic.policy_changed:
                cost += self._send(topic, topic.current, full=False)
                topic.changed, topic.policy_changed = {}, False
            if topic.joining:
                cost += self._send(topic, topic.joining, full=True)
                topic.current |= topic.joining
                topic.joining = set()
        self._rest_until = self._loop.time() + min(cost, _MAX_REST_SECONDS)

    def _send(self, topic: Topic, connections: "set[Connection]", *, full: bool) -> float:
        """Returns the estimated cost."""
        if not connections:
            return 0.0
        names = topic.key[1] == EVERY_SERVICE
        data = self._names(topic, full) if names else self._instances(topic, full)
        for connection in connections:
            if connection.link.full:
                connection.behind.add(topic.key)
            elif names and connection.caller.grant.services:
                connection.link.write(self._names(topic, full, connection.caller))
            else:
                connection.link.write(data)
        self.pushes += len(connections)
        return len(connections) * (_SECONDS_PER_PUSH + len(data) * _SECONDS_PER_BYTE)

    def _instances(self, topic: Topic, full: bool) -> bytes:
        registry = self._registry
        service = registry.service(*topic.key)
        entries = service.entries
        if full:
            changed, removed = service.encoded(), []
        else:
            changed = json_list([entries[key].shown for key in topic.changed if key in entries])
            removed = [key for key in topic.changed if key not in entries]
        policy = service.rules.policy if full or topic.policy_changed else None
        encoded: Any = msgspec.Raw(changed)
        push = Instances(service.name, registry.revision, full, encoded, removed, policy, registry.stale)
        return frame(_encode(push))

    def _names(self, topic: Topic, full: bool, caller: Caller | None = None) -> bytes:
        registry, namespace = self._registry, topic.key[0]
        push = Services(registry.revision, full, stale=registry.stale)
        for name in registry.names(namespace) if full else topic.changed:
            if not caller or caller.may("read", namespace, name):
                (push.changed if registry.service(namespace, name).entries else push.removed).append(name)
        return frame(_encode(push))
