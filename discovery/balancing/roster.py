"""The members of one service, kept in step with its snapshots, and the choice among them. No lock here."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence

from discovery.balancing.filters import ZONE_KEY, Filter, matching, selector_for, without
from discovery.balancing.member import WARM_STEPS, Member
from discovery.balancing.settings import STRATEGIES, BalancingSettings
from discovery.balancing.strategies import ChooseFunction, Clock, Selector, rng, strategy_factory
from discovery.model import Policy, ServiceInstance, Snapshot, Status

logger = logging.getLogger("discovery.balancing")

Hint = Mapping[str, str]
MAX_HINTS = 64
"""How many different hints keep a selector. Hints come from requests, so there is no end to them."""


class Roster:
    def __init__(
        self,
        settings: BalancingSettings,
        strategy: str | ChooseFunction | None,
        filters: Sequence[Filter],
        clock: Clock,
    ) -> None:
        self.snapshot: Snapshot | None = None
        self.members: dict[str, Member] = {}
        self.benched: set[Member] = set()
        """Listed, and out of rotation."""
        self.selector: Selector
        self._settings, self._own_strategy, self._own_filters, self._clock = (
            settings,
            strategy,
            filters,
            clock,
        )
        self._hinted: dict[frozenset[tuple[str, str]], Selector] = {}
        self._policy: Policy | None = None
        self._seed = str(rng.random())

    def update(self, snapshot: Snapshot) -> list[Member]:
        """Returns the new members that start slowly."""
        last = self.snapshot
        follows = last is not None and snapshot.revision == last.revision + 1
        if snapshot.policy != self._policy:
            self._adopt(snapshot.policy, snapshot.service_id)
            follows = False
        changed, gone = self._delta(snapshot) if follows and not self._filters else self._compare(snapshot)
        warmth = 1 if self._settings.slow_start and self.members else WARM_STEPS
        for instance_id in gone:
            self._drop(instance_id)
        rng.shuffle(changed)  # so that a fleet of callers does not start on one instance
        added = [member for instance in changed if (member := self._put(instance, warmth))]
        self.snapshot = snapshot
        return added if warmth < WARM_STEPS else []

    def select(
        self, key: str | None, hint: Hint | None, avoid: Collection[Member], count: int
    ) -> list[Member]:
        """Up to `count` members, the best first. Those out of rotation are the last resort."""
        selector = self._for_hint(hint) if hint else self.selector
        hidden = [member for member in avoid if member.rotating]
        chosen: list[Member] = []
        try:
            for member in hidden:
                self._index(member, False)
            while self.selector.size and len(chosen) < count:
                chosen.append((selector if selector.size else self.selector).pick(key))
                if len(chosen) < count:
                    hidden.append(chosen[-1])
                    self._index(chosen[-1], False)
        finally:
            for member in hidden:
                self._index(member, True)
        if len(chosen) < count:
            spare = self.benched.difference(avoid)
            chosen += sorted(spare, key=lambda member: rng.expovariate(member.weight))[: count - len(chosen)]
        return chosen

    def place(self, member: Member) -> None:
        """Put a member in rotation or take it out, as its state now asks."""
        rotating = member.listed and not member.sick and not member.ejected_until
        if member.rotating and not (rotating and member.weight == member.due_weight()):
            self._index(member, False)
        member.weight = member.due_weight()
        if rotating and not member.rotating:
            self._index(member, True)
        if member.listed and not rotating:
            self.benched.add(member)
        else:
            self.benched.discard(member)

    def _adopt(self, policy: Policy, service_id: str) -> None:
        strategy = self._own_strategy or policy.strategy or STRATEGIES[0]
        if not self._own_strategy and strategy not in STRATEGIES:
            logger.warning("ignoring the registry's unknown strategy %.80r for %r", strategy, service_id)
            strategy = STRATEGIES[0]
        self._strategy = strategy_factory(strategy, self._clock)
        splits = self._settings.splits or policy.splits
        self._splits = [split for split in splits if split.percent]
        self._filters = [matching(self._settings.match)] if self._settings.match else []
        self._filters += self._own_filters
        if closed := [split for split in splits if not split.percent]:
            self._filters.append(without(closed))
        self._routing_keys = {ZONE_KEY, *(split.key for split in self._splits)}
        self._hinted.clear()
        self.selector = self._select_among({})
        self._policy = policy

    def _delta(self, snapshot: Snapshot) -> tuple[list[ServiceInstance], Iterable[str]]:
        changed = [each for each in snapshot.changed if each.weight and each.status is Status.UP]
        named = {each.instance_id for each in (*snapshot.removed, *snapshot.changed)}
        return changed, named - {each.instance_id for each in changed}

    def _compare(self, snapshot: Snapshot) -> tuple[list[ServiceInstance], Iterable[str]]:
        instances = [each for each in snapshot.instances if each.weight]
        for narrow in self._filters:
            instances = list(narrow(instances))
        unseen = self.members.copy()
        changed = [
            each
            for each in instances
            if (member := unseen.pop(each.instance_id, None)) is None or member.instance is not each
        ]
        return changed, unseen

    def _put(self, instance: ServiceInstance, warmth: int) -> Member | None:
        """Returns the member if it is new."""
        member = self.members.get(instance.instance_id)
        if member and (member.instance.host, member.instance.port) == (instance.host, instance.port):
            before, after = member.instance.metadata, instance.metadata
            if member.rotating and any(before.get(key) != after.get(key) for key in self._routing_keys):
                self._index(member, False)
            member.instance = instance
            self.place(member)
            return None
        self._drop(instance.instance_id)
        member = self.members[instance.instance_id] = Member(instance, warmth)
        self._index(member, True)
        return member

    def _drop(self, instance_id: str) -> None:
        if member := self.members.pop(instance_id, None):
            member.listed = False
            self.place(member)

    def _index(self, member: Member, rotating: bool) -> None:
        member.rotating = rotating
        (self.selector.add if rotating else self.selector.remove)(member)
        for hint, selector in self._hinted.items():
            if member.instance.metadata.items() >= hint:
                (selector.add if rotating else selector.remove)(member)

    def _for_hint(self, hint: Hint) -> Selector:
        pairs = frozenset(hint.items())
        if pairs not in self._hinted:
            if len(self._hinted) >= MAX_HINTS:
                del self._hinted[next(iter(self._hinted))]
            self._hinted[pairs] = self._select_among(hint)
            used = [key for each in self._hinted for key, _ in each]
            self._routing_keys = {ZONE_KEY, *(split.key for split in self._splits), *used}
        return self._hinted[pairs]

    def _select_among(self, hint: Hint) -> Selector:
        selector = selector_for(self._strategy, self._settings, self._splits, self._seed)
        for member in self.members.values():
            if member.rotating and hint.items() <= member.instance.metadata.items():
                selector.add(member)
        return selector
