"""Strategies choose one member. Each keeps its own index, so a change costs little however long the list."""

import functools
import heapq
import itertools
import random
import struct
from abc import ABC, abstractmethod
from bisect import bisect, bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from discovery.balancing.member import Member

Clock = Callable[[], float]
ChooseFunction = Callable[[Sequence[Member], str | None], Member]
"""A strategy of the user's own: given the members and the call's key, it returns one of them."""

# Not the module's shared generator: an app that seeds it would start all its processes on one instance.
rng = random.Random()


class Selector(ABC):
    """A set of members that can choose one. Its owner holds a lock, and picks only while `size` is not 0.

    A member's weight and metadata stay the same between `add` and `remove`.
    """

    size = 0

    @abstractmethod
    def add(self, member: Member) -> None: ...

    @abstractmethod
    def remove(self, member: Member) -> None: ...

    @abstractmethod
    def pick(self, key: str | None) -> Member: ...


class RoundRobin(Selector):
    """Smooth and weighted: equal weights share a queue, and the queue whose turn is due first goes next."""

    def __init__(self) -> None:
        self._queues: dict[float, OrderedDict[Member, None]] = {}
        self._turns: list[list[Any]] = []  # a heap of [due, weight, interval, queue]
        self._now = 0.0
        self._changed = False

    def add(self, member: Member) -> None:
        if member.weight not in self._queues:
            self._queues[member.weight] = OrderedDict()
        self._queues[member.weight][member] = None
        self.size += 1
        self._changed = True

    def remove(self, member: Member) -> None:
        queue = self._queues[member.weight]
        del queue[member]
        if not queue:
            del self._queues[member.weight]
        self.size -= 1
        self._changed = True

    def pick(self, key: str | None) -> Member:
        if self._changed:
            self._reschedule()
        turns = self._turns
        turn = turns[0]
        if len(turns) > 1:
            self._now = turn[0]
            turn[0] += turn[2]
            heapq.heapreplace(turns, turn)
        queue: OrderedDict[Member, None] = turn[3]
        member = next(iter(queue))
        queue.move_to_end(member)
        return member

    def _reschedule(self) -> None:
        """Each queue keeps the part of its interval that it still had to wait."""
        waits = {weight: (due - self._now) / interval for due, weight, interval, _ in self._turns}
        self._turns = []
        for weight, queue in self._queues.items():
            interval = 1 / (weight * len(queue))
            wait = waits[weight] if weight in waits else rng.random()
            self._turns.append([wait * interval, weight, interval, queue])
        heapq.heapify(self._turns)
        self._now, self._changed = 0.0, False


class Random(Selector):
    """Weighted: it draws a weight, and then one of the members that have it."""

    def __init__(self) -> None:
        self._groups: dict[float, list[Member]] = {}
        self._places: dict[Member, int] = {}
        self._table: tuple[list[float], list[list[Member]]] | None = None

    def add(self, member: Member) -> None:
        group = self._groups.setdefault(member.weight, [])
        self._places[member] = len(group)
        group.append(member)
        self.size += 1
        self._table = None

    def remove(self, member: Member) -> None:
        group, place = self._groups[member.weight], self._places.pop(member)
        if (last := group.pop()) is not member:
            group[place], self._places[last] = last, place
        if not group:
            del self._groups[member.weight]
        self.size -= 1
        self._table = None

    def draw(self) -> Member:
        if not self._table:
            totals = (weight * len(group) for weight, group in self._groups.items())
            self._table = list(itertools.accumulate(totals)), list(self._groups.values())
        bounds, groups = self._table
        group = groups[bisect_left(bounds, rng.random() * bounds[-1])]
        return group[int(rng.random() * len(group))]

    def pick(self, key: str | None) -> Member:
        return self.draw()


class LeastRequests(Random):
    """The fewest calls in flight for its weight: of all members if they are few, else of a sample."""

    SAMPLE = 16

    def pick(self, key: str | None) -> Member:
        first = self.draw()
        if not first.active:
            return first
        rivals = list(self._places) if self.size <= self.SAMPLE else [self.draw() for _ in range(3)]
        rng.shuffle(rivals)
        return min(first, *rivals, key=lambda member: member.active / member.weight)


class PeakEwma(Random):
    """The cheaper of two members drawn by weight, where the cost is latency times load."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock

    def pick(self, key: str | None) -> Member:
        first = self.draw()
        for _ in range(4):
            if (second := self.draw()) is not first:
                now = self._clock()
                return second if self._cost(second, now) < self._cost(first, now) else first
        return first

    @staticmethod
    def _cost(member: Member, now: float) -> float:
        # An unmeasured member gets one call at once, and more when it has answered.
        latency = member.latency(now) or (1.0 if member.active else 0.0)
        return latency * (member.active + 1)


class ConsistentHash(Random):
    """The member with a point nearest after one of the key's points, its distance divided by its weight.

    That score depends on no other member, so one that leaves moves only its own keys. Several points for
    the key spread keys as evenly as hundreds of points for each member would. A call with no key is random.
    """

    def __init__(self) -> None:
        super().__init__()
        self._rings: dict[float, list[int]] = {}
        self._owners: dict[int, Member] = {}
        self._sorted = False  # the first members come in bulk

    def add(self, member: Member) -> None:
        super().add(member)
        ring = self._rings.setdefault(member.weight, [])
        for point in hash_points("instance " + member.instance.instance_id):
            self._owners[point] = member
            if self._sorted:
                insort(ring, point)
            else:
                ring.append(point)

    def remove(self, member: Member) -> None:
        super().remove(member)
        self._sort()
        ring = self._rings[member.weight]
        for point in hash_points("instance " + member.instance.instance_id):
            del self._owners[point], ring[bisect_left(ring, point)]
        if not ring:
            del self._rings[member.weight]

    def pick(self, key: str | None) -> Member:
        if key is None:
            return self.draw()
        self._sort()
        probes = hash_points("key " + key)
        best, nearest = float("inf"), 0
        for weight, ring in self._rings.items():
            for probe in probes:
                point = ring[bisect(ring, probe) % len(ring)]
                if (score := (point - probe) % HASH_RANGE / weight) < best:
                    best, nearest = score, point
        return self._owners[nearest]

    def _sort(self) -> None:
        if not self._sorted:
            for ring in self._rings.values():
                ring.sort()
            self._sorted = True


class Custom(Selector):
    def __init__(self, function: ChooseFunction) -> None:
        self._function = function
        self._members: dict[Member, None] = {}
        self._listed: tuple[Member, ...] = ()

    def add(self, member: Member) -> None:
        self._members[member] = None
        self.size, self._listed = len(self._members), ()

    def remove(self, member: Member) -> None:
        del self._members[member]
        self.size, self._listed = len(self._members), ()

    def pick(self, key: str | None) -> Member:
        if not self._listed:
            self._listed = tuple(sorted(self._members, key=lambda member: member.instance.instance_id))
        member = self._function(self._listed, key)
        if not isinstance(member, Member) or member not in self._members:
            raise TypeError(f"a strategy must return one of the members it was given; got {member!r:.80}")
        return member


def strategy_factory(strategy: str | ChooseFunction, clock: Clock) -> Callable[[], Selector]:
    if callable(strategy):
        return functools.partial(Custom, strategy)
    built_in: dict[str, Callable[[], Selector]] = {
        "round_robin": RoundRobin,
        "random": Random,
        "least_requests": LeastRequests,
        "peak_ewma": functools.partial(PeakEwma, clock),
        "consistent_hash": ConsistentHash,
    }
    return built_in[strategy]


HASH_RANGE = 2**64
_POINTS = struct.Struct("<16Q")


def hash_points(text: str) -> tuple[int, ...]:
    """The same in every process, unlike `hash`."""
    import hashlib  # loads OpenSSL

    return _POINTS.unpack(hashlib.shake_128(text.encode(errors="surrogatepass")).digest(_POINTS.size))
