"""What this node writes to etcd for its own clients, and what it shows of the other nodes'. No I/O.

An instance has one key, under the lease of the node that last claimed it. Two devices keep a live instance
listed while it moves between nodes:

- An *offer*. A node that loses an instance which may live on elsewhere marks the key as offered, and deletes
  it only if no other node has claimed it a moment later.
- An *orphan*. A key that went with its node's lease, or unseen, stays listed while its owner reconnects.
"""

import itertools
import sys
from collections.abc import Callable
from typing import Protocol

import msgspec

from discovery.backend import skip_record
from discovery.model import ServiceInstance
from discovery.server.events import Held, Releasing
from discovery.server.leases import LeaseKey as Key
from discovery.server.state import Entry, Holder, Registry, decode_instance

from .leases import SharedLeases
from .nodes import Nodes
from .replica import Change
from .timing import GRACE, LEASE, NACOS_GRACE, OFFER, SETTLE

# Every node has these by itself.
_NOT_SHARED = ("peer", "mirror", "persistent")


class Contact(Protocol):
    @property
    def stale(self) -> bool: ...
    @property
    def settled(self) -> bool: ...


class Claim(msgspec.Struct, omit_defaults=True, gc=False):
    """The value of an instance's key."""

    instance: msgspec.Raw
    door: str = "connection"
    ttl: float = 0.0
    offered: bool = False


class Stored(msgspec.Struct, gc=False):
    """What is remembered of a key. The instance itself is in the registry."""

    owner: int
    digest: int
    door: str
    ttl: float
    offered: bool
    taken: tuple[int, float] | None = None
    """From whom this node took it, and when."""


class Write(msgspec.Struct, gc=False):
    key: bytes
    value: bytes | None
    owner: int
    """The lease to put it under, or the one that it must be under to be deleted."""


encode_key = _encode = msgspec.json.Encoder().encode
_decode_key = msgspec.json.Decoder(Key).decode
_decode_claim = msgspec.json.Decoder(Claim).decode


class Instances:
    def __init__(
        self,
        registry: Registry,
        nodes: Nodes,
        contact: Contact,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called when `plan` may have something to write."""
        self.leases = SharedLeases(registry, self)
        self.owned = 0
        """How many keys are under this node's lease."""
        self._registry, self._nodes, self._contact = registry, nodes, contact
        self._clock, self._wake = clock, wake
        self._id = nodes.own_id
        self._peer = Holder("peer")
        self._stored: dict[Key, Stored] = {}
        self._dirty: dict[Key, bool] = {}
        """Keys to look at. True: a client wrote it here, which takes it from any other node."""
        self._writing: dict[Key, bool] = {}
        self._doomed: dict[Key, int] = {}
        """Under this other node's lease, yet this node's to remove: deregistered here, or inherited."""
        self._offers: dict[Key, tuple[Claim, float]] = {}
        """With the time at which each ends."""
        self._orphans: dict[Key, Stored] = {}
        self._orphaned_at: dict[tuple[int, str], float] = {}
        """By owner and door."""
        registry.bus.on(Held, self._on_held)
        registry.bus.on(Releasing, self._on_releasing)

    @property
    def backlog(self) -> int:
        return len(self._dirty) + len(self._writing)

    @property
    def missing_nodes(self) -> set[int]:
        """Those that left orphans."""
        return {owner for owner, _ in self._orphaned_at} - self._nodes.members.keys()

    # This node's clients

    def _on_held(self, event: Held) -> None:
        if event.holder.kind not in _NOT_SHARED:
            for key in map(_key, event.entries):
                self._offers.pop(key, None)
                self._doomed.pop(key, None)
                self._mark(key, claimed=not self.leases.copying)

    def _on_releasing(self, event: Releasing) -> None:
        if event.holder.kind in _NOT_SHARED:
            return
        shown: dict[Key, ServiceInstance | None] = {}
        for entry in event.entries:
            self._mark(key := _key(entry))
            if entry.claims and any(
                each.kind not in _NOT_SHARED for each in entry.claims.keys() - {event.holder}
            ):
                continue
            stored = self._stored.get(key)
            elsewhere = stored if stored and stored.owner != self._id else None
            on_lease = event.holder is self.leases.holder
            if not event.explicit and (on_lease or not self._contact.settled or self._has_rival(stored)):
                claim = self._claim(key, entry, event.holder)
                claim.ttl = claim.ttl or (stored.ttl if stored and on_lease else 0.0)
                slow = claim.door == "nacos" and not self._contact.settled
                self._offer(key, claim, NACOS_GRACE if slow else OFFER)
                if entry not in self._peer.entries:
                    shown[key] = decode_instance(claim.instance)
            elif not elsewhere or self._is_claimed(key) or (on_lease and elsewhere.ttl):
                if elsewhere:
                    self._doomed[key] = elsewhere.owner
                self._orphans.pop(key, None)
                shown[key] = None
        self._show(shown)

    def _offer(self, key: Key, claim: Claim, seconds: float) -> None:
        self._offers[key] = msgspec.structs.replace(claim, offered=True), self._clock() + seconds
        self._mark(key)

    def _has_rival(self, stored: Stored | None) -> bool:
        """Whether another node may hold the instance too, as when a process overlaps its successor."""
        if not stored or stored.owner != self._id:
            return bool(stored)
        if not stored.taken:
            return False
        return self._clock() - stored.taken[1] < LEASE and self._nodes.is_serving(stored.taken[0])

    def lease_elsewhere(self, key: Key) -> tuple[ServiceInstance, float] | None:
        stored, entry = self._stored.get(key) or self._orphans.get(key), self._entry(key)
        record = entry and entry.record_of(self._peer)
        return (decode_instance(record), stored.ttl) if stored and stored.ttl and record else None

    def inherit(self, predecessor: int) -> None:
        """Offer a dead node's Nacos instances, so that nodes which join during their long wait list them."""
        for key, stored in self._stored.items():
            if (stored.owner, stored.door) != (predecessor, "nacos") or self._own_claim(key):
                continue
            if entry := self._entry(key):
                self._doomed[key] = predecessor
                self._offer(key, Claim(msgspec.Raw(entry.record), stored.door), NACOS_GRACE)

    # Writing

    def plan(self, limit: int) -> list[Write]:
        """The next writes. Call `done` once their outcome has been applied, or they have failed."""
        writes = []
        for key in list(itertools.islice(self._dirty, limit)):
            if write := self._write_for(key, claimed := self._dirty.pop(key)):
                self._writing[key] = claimed
                writes.append(write)
        return writes

    def _write_for(self, key: Key, claimed: bool) -> Write | None:
        stored, claim = self._stored.get(key), self._own_claim(key)
        if not claim:
            if stored and stored.owner in (self._id, self._doomed.get(key)):
                return Write(_encode(key), None, stored.owner)
            return None
        value = _encode(claim)
        if stored and stored.owner == self._id:
            needed = stored.digest != hash(value)
        elif claim.offered:
            needed = key in self._doomed
        else:
            needed = claimed or not stored or stored.offered
        return Write(_encode(key), value, self._id) if needed else None

    def done(self, failed: bool) -> None:
        writing, self._writing = self._writing, {}
        if failed:
            for key, claimed in writing.items():
                self._mark(key, claimed)

    def is_pending(self, key: Key) -> bool:
        return key in self._dirty or key in self._writing

    def _mark(self, key: Key, claimed: bool = False) -> None:
        self._dirty[key] = claimed or self._dirty.get(key, False)
        self._wake()

    def _is_claimed(self, key: Key) -> bool:
        """Whether a client wrote the instance here, and etcd has yet to confirm that."""
        return self._dirty.get(key, False) or self._writing.get(key, False)

    def _own_claim(self, key: Key) -> Claim | None:
        if held := self._held_here(key):
            return self._claim(key, *held)
        return self._offers[key][0] if key in self._offers else None

    def _held_here(self, key: Key) -> tuple[Entry, Holder] | None:
        if entry := self._entry(key):
            for holder in reversed(entry.claims or (entry.holder,)):
                if holder.kind not in _NOT_SHARED:
                    return entry, holder
        return None

    def _claim(self, key: Key, entry: Entry, holder: Holder) -> Claim:
        ttl = self.leases.ttl(key) if holder is self.leases.holder else None
        return Claim(msgspec.Raw(entry.record_of(holder) or b""), holder.kind, ttl or 0.0)

    # Following

    def apply(self, changes: list[Change]) -> None:
        shown: dict[Key, ServiceInstance | None] = {}
        adopted = []
        for name, value, owner, revision in changes:
            try:
                key = _decode_key(name)
                if value is not None:
                    self._on_put(key, value, owner, shown)
                elif self._on_delete(key, revision, shown):
                    adopted.append(key)
            except ValueError as error:
                skip_record(f"etcd key {name!r}", error)
        self._show(shown)
        for key in adopted:
            self.leases.join(key)

    def _on_put(self, key: Key, value: bytes, owner: int, shown: dict[Key, ServiceInstance | None]) -> None:
        claim, before = _decode_claim(value), self._stored.get(key)
        stored = Stored(owner, hash(value), sys.intern(claim.door), claim.ttl, claim.offered)
        if owner == self._id:
            if before:
                stored.taken = before.taken if before.owner == owner else (before.owner, self._clock())
            if self._held_here(key):
                shown[key] = None
            elif key not in self._offers and (shown[key] if key in shown else self._entry(key)):
                # The client has moved on, and this write overtook that of its new node.
                self._offer(key, claim, OFFER)
            if key in self._writing:
                self._writing[key] = False
            else:  # a write that was given up, and landed after all
                self._mark(key)
        else:
            instance = decode_instance(claim.instance)
            if instance.key != key[1:]:
                raise ValueError("it holds another instance")
            shown[key] = instance
            self._offers.pop(key, None)
            if (entry := self._entry(key)) and not self._is_claimed(key):
                if entry.holder is not self._peer:  # the registry shows the holder that came last
                    self._registry.drop(self._peer, [entry])
                if claim.ttl and self.leases.ttl(key):
                    self.leases.copy(key, instance, claim.ttl)
            if claim.offered:
                self._mark(key)
        self._stored[key] = stored
        self._orphans.pop(key, None)
        self._doomed.pop(key, None)
        self.owned += (owner == self._id) - bool(before and before.owner == self._id)

    def _on_delete(self, key: Key, revision: int, shown: dict[Key, ServiceInstance | None]) -> bool:
        """Returns whether it is a lease whose node is gone, and which needs a timer here."""
        if not (stored := self._stored.pop(key, None)):
            return False
        self.owned -= stored.owner == self._id
        self._mark(key)
        doomed = self._doomed.pop(key, None)
        if revision and not self._nodes.ended_at(stored.owner, revision):
            if stored.ttl and not stored.offered and self.leases.ttl(key) and not self._is_claimed(key):
                self.leases.end(key)
            if key not in self._offers:
                shown[key] = None
        elif stored.owner != self._id and not doomed:
            self._orphans[key] = stored
            self._orphaned_at[stored.owner, stored.door] = self._clock()
            return bool(revision and stored.ttl and not stored.offered)
        return False

    # Giving up

    def keep_orphans(self, owner: int) -> None:
        """Their node is alive, though cut off from etcd."""
        for group in self._orphaned_at:
            if group[0] == owner:
                self._orphaned_at[group] = self._clock()

    def tick(self) -> None:
        now = self._clock()
        if self._contact.stale:
            self._orphaned_at = dict.fromkeys(self._orphaned_at, now)
        if not self._contact.settled:
            return
        patience = 0 if self._nodes.all_heard else GRACE
        gone = [key for key, (_, end) in self._offers.items() if now > end + patience]
        for key in gone:
            del self._offers[key]
            self._mark(key)
        for group in [group for group in self._orphaned_at if now > self._orphans_due(*group)]:
            del self._orphaned_at[group]
            for key in [key for key, each in self._orphans.items() if (each.owner, each.door) == group]:
                del self._orphans[key]
                gone.append(key)
        self._show(dict.fromkeys(key for key in gone if not self._is_elsewhere(key)))

    def _orphans_due(self, owner: int, door: str) -> float:
        since, back = self._orphaned_at[owner, door], self._nodes.back_since(owner)
        grace = NACOS_GRACE if door == "nacos" else GRACE
        if back is None:
            return since + grace
        # The SDK registers again at once; other clients do so on timers of their own.
        return max(since, back) + (SETTLE if door == "connection" and self._nodes.all_heard else grace)

    def _is_elsewhere(self, key: Key) -> bool:
        stored = self._stored.get(key) or self._orphans.get(key)
        return bool(stored and stored.owner != self._id and key not in self._doomed)

    # The registry

    def _entry(self, key: Key) -> Entry | None:
        service = self._registry.services.get(key[:2])
        return service.entries.get(key[2]) if service else None

    def _show(self, shown: dict[Key, ServiceInstance | None]) -> None:
        """Hold these for other nodes' sake. None lets go."""
        listed: dict[str, list[ServiceInstance]] = {}
        gone = []
        for key, instance in shown.items():
            if instance:
                listed.setdefault(key[0], []).append(instance)
            elif entry := self._entry(key):
                gone.append(entry)
        for namespace, instances in listed.items():
            self._registry.publish(self._peer, namespace, instances)
        if gone:
            self._registry.drop(self._peer, gone)


def _key(entry: Entry) -> Key:
    return entry.service.namespace, entry.service.name, entry.instance_id
