"""What narrows the choice: filters over the list, and selectors that stand in front of a strategy."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence

from discovery.balancing.member import Member
from discovery.balancing.settings import BalancingSettings
from discovery.balancing.strategies import HASH_RANGE, Selector, hash_points, rng
from discovery.model import ServiceInstance, Split

Filter = Callable[[Sequence[ServiceInstance]], Iterable[ServiceInstance]]
"""Given a service's instances each time they change, returns those that may be called."""

ZONE_KEY = "zone"
_GOLDEN_RATIO = 0.6180339887498949


def matching(wanted: Mapping[str, str]) -> Filter:
    return lambda instances: [each for each in instances if wanted.items() <= each.metadata.items()]


def without(closed: Sequence[Split]) -> Filter:
    """A split of 0% is a rollback: its instances get nothing, not even a retry, while any other exists."""
    return lambda instances: [each for each in instances if _lane(closed, each) == len(closed)] or instances


def selector_for(
    strategy: Callable[[], Selector], settings: BalancingSettings, splits: Sequence[Split], seed: str
) -> Selector:
    """Splits, then zones within each split, then a subset of each zone."""

    def subset() -> Selector:
        return Subset(strategy(), settings.subset, seed) if settings.subset else strategy()

    def zones() -> Selector:
        if settings.zone is None:
            return subset()
        return Zones(subset(), subset(), settings.zone, settings.zone_min_instances)

    return Splitter(zones, splits) if splits else zones()


class Subset(Selector):
    """The members that rank first for this caller. When one leaves or is ejected, the next steps in."""

    def __init__(self, inner: Selector, limit: int, seed: str) -> None:
        self._inner, self._limit, self._seed = inner, limit, seed
        self._ranks: list[int] = []
        self._members: list[Member] = []

    def add(self, member: Member) -> None:
        rank = self._rank(member)
        place = bisect_left(self._ranks, rank)
        self._ranks.insert(place, rank)
        self._members.insert(place, member)
        self.size += 1
        if place < self._limit:
            self._inner.add(member)
            if self.size > self._limit:
                self._inner.remove(self._members[self._limit])

    def remove(self, member: Member) -> None:
        place = bisect_left(self._ranks, self._rank(member))
        del self._ranks[place], self._members[place]
        self.size -= 1
        if place < self._limit:
            self._inner.remove(member)
            if self.size >= self._limit:
                self._inner.add(self._members[self._limit - 1])

    def pick(self, key: str | None) -> Member:
        return self._inner.pick(key)

    def _rank(self, member: Member) -> int:
        return hash_points(self._seed + member.instance.instance_id)[0]


class _Router(Selector):
    """Keeps members in several selectors, and shares the calls out among those."""

    def __init__(self) -> None:
        self._position = rng.random()

    def home(self, member: Member) -> Selector:
        raise NotImplementedError

    def add(self, member: Member) -> None:
        self.home(member).add(member)
        self.size += 1

    def remove(self, member: Member) -> None:
        self.home(member).remove(member)
        self.size -= 1

    def fraction(self, key: str | None) -> float:
        """A number below 1: always the same for a key, and otherwise more even than a random one."""
        if key is not None:
            return hash_points(type(self).__name__ + key)[0] / HASH_RANGE
        self._position = (self._position + _GOLDEN_RATIO) % 1
        return self._position


class Zones(_Router):
    """The caller's zone takes every call while it has `minimum` members, and a share when it has fewer."""

    def __init__(self, near: Selector, far: Selector, zone: str, minimum: int) -> None:
        super().__init__()
        self._near, self._far, self._zone, self._minimum = near, far, zone, minimum

    def home(self, member: Member) -> Selector:
        return self._near if member.instance.metadata.get(ZONE_KEY) == self._zone else self._far

    def pick(self, key: str | None) -> Member:
        near = self._near.size
        stays = near >= self._minimum or not self._far.size or self.fraction(key) * self._minimum < near
        return (self._near if stays else self._far).pick(key)


class Splitter(_Router):
    """Each split takes its percentage. The instances in no split take the rest, and any unused share."""

    def __init__(self, lane: Callable[[], Selector], splits: Sequence[Split]) -> None:
        super().__init__()
        self._splits = splits
        self._lanes = [lane() for _ in range(len(splits) + 1)]

    def home(self, member: Member) -> Selector:
        return self._lanes[_lane(self._splits, member.instance)]

    def pick(self, key: str | None) -> Member:
        rest = self._lanes[-1]
        shares = [(split.percent, lane) for split, lane in zip(self._splits, self._lanes, strict=False)]
        shares = [(percent, lane) for percent, lane in shares if lane.size]
        total = sum(percent for percent, _ in shares)
        point = self.fraction(key) * (max(total, 100) if rest.size else total)
        for percent, lane in shares:
            if point < percent:
                return lane.pick(key)
            point -= percent
        return (rest if rest.size else shares[-1][1]).pick(key)


def _lane(splits: Sequence[Split], instance: ServiceInstance) -> int:
    """The first split that covers the instance, or one past the last."""
    for index, split in enumerate(splits):
        if instance.metadata.get(split.key) == split.value:
            return index
    return len(splits)
