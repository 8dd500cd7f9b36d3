"""One service as its callers in this process see it: who is next, who is ejected, what may be retried."""

import heapq
import itertools
import logging
import threading
from collections.abc import Callable, Collection, Sequence

from discovery.balancing.events import BalancerEvent, Ejected, Finished, Outcome, Picked, Restored
from discovery.balancing.member import WARM_STEPS, Member
from discovery.balancing.roster import Hint, Roster
from discovery.balancing.settings import BalancingSettings
from discovery.balancing.strategies import Clock
from discovery.errors import NoInstancesError
from discovery.model import Snapshot

logger = logging.getLogger("discovery.balancing")

Listener = Callable[[BalancerEvent], object]

BUDGET_WINDOW_SECONDS = 10.0
FAILURE_LATENCY_SECONDS = 1.0
"""The least that a failure counts as, or an instance that fails at once would look like the fastest."""
MAX_SUSPECTS = 32
"""How many members a retry passes over because their last call failed."""

_SUCCESS = Outcome.SUCCESS


class Service:
    def __init__(
        self,
        name: str,
        settings: BalancingSettings,
        roster: Roster,
        peek: Callable[[str], Snapshot | None],
        listeners: Sequence[Listener],
        clock: Clock,
    ) -> None:
        self.name, self.settings, self.roster, self.clock = name, settings, roster, clock
        self.listeners = listeners
        self.retry_methods = frozenset(method.upper() for method in settings.retry_methods)
        self._peek = peek
        self._lock = threading.RLock()
        self._timers: list[tuple[float, int, Callable[[Member, float], None], Member]] = []
        self._sequence = itertools.count()
        self._suspects: set[Member] = set()
        """Those whose last call failed."""
        self.calls = 0.0
        self._retries = 0.0
        self._window_began = clock()

    def refresh(self, snapshot: Snapshot) -> None:
        with self._lock:
            snapshot = self._peek(self.name) or snapshot  # another thread may have brought a newer one
            if snapshot is not self.roster.snapshot:
                for member in self.roster.update(snapshot):
                    self._at(self.clock() + self.settings.slow_start / (WARM_STEPS - 1), self._warm, member)
                self._suspects = {member for member in self._suspects if member.listed}

    def members(self) -> list[Member]:
        """As the registry last listed them."""
        with self._lock:
            if snapshot := self._peek(self.name):
                self.refresh(snapshot)
            return list(self.roster.members.values())

    def select(self, key: str | None, hint: Hint | None, avoid: Collection[Member] = ()) -> Member:
        with self._lock:
            if self._timers:
                self._run_timers()
            selector = self.roster.selector
            if selector.size and not hint and not avoid:
                member = selector.pick(key)
            elif chosen := self.roster.select(key, hint, avoid, 1):
                member = chosen[0]
            else:
                raise no_instances(self.roster.snapshot, avoided=bool(avoid))
        if self.listeners:
            self.emit(Picked(member.instance))
        return member

    def alternatives(
        self, key: str | None, hint: Hint | None, tried: list[Member], count: int
    ) -> list[Member]:
        """Where a retry could go, the best first. Members that have just failed another call come late."""
        with self._lock:
            if snapshot := self._peek(self.name):
                self.refresh(snapshot)
            self._run_timers()
            others = (member for member in self._suspects if member.rotating and member not in tried)
            suspects = list(itertools.islice(others, MAX_SUSPECTS))
            if len(suspects) + sum(member.rotating for member in tried) >= self.roster.selector.size:
                suspects = []
            return self.roster.select(key, hint, tried + suspects, count)

    def begin(self, member: Member) -> float:
        """An attempt starts. Returns the time, for `finish`."""
        with self._lock:
            member.active += 1
            if member.ejections and member.rotating:
                self._eject(member)  # one trial at a time: only its success ends the ejection
        return self.clock()

    def finish(self, member: Member, began: float, outcome: Outcome) -> None:
        now = self.clock()
        events: Sequence[BalancerEvent] = ()
        with self._lock:
            member.active -= 1
            if outcome is _SUCCESS:
                member.measure(now - began, now)
                if member.failures:
                    events = self._restore(member)
            elif outcome is not Outcome.ABANDONED:
                member.measure(max(now - began, FAILURE_LATENCY_SECONDS), now)
                events = self._blame(member, outcome)
        if self.listeners:
            self.emit(Finished(member.instance, outcome, now - began))
        for event in events:
            self.emit(event)

    def set_sick(self, member: Member, reason: str | None) -> None:
        """The result of an active health check."""
        with self._lock:
            if member.sick == bool(reason):
                return
            member.sick = bool(reason)
            self.roster.place(member)
        self.emit(Ejected(member.instance, reason) if reason else Restored(member.instance))

    def spend_retry(self, member: Member, began: float, outcome: Outcome) -> bool:
        """Whether the budget allows a retry of this attempt."""
        now = self.clock()
        with self._lock:
            if outcome is Outcome.BROKEN:
                if began < member.broke_at:
                    return True  # one crash is paid for once, however many calls were in flight
                member.broke_at = now
            if (windows := (now - self._window_began) / BUDGET_WINDOW_SECONDS) >= 1:
                # Calls are counted without a clock: half of an average window's carry over.
                self.calls, self._retries, self._window_began = self.calls / windows / 2, 0.0, now
            if self._retries + 1 > self.settings.retry_reserve + self.settings.retry_budget * self.calls:
                return False
            self._retries += 1
            return True

    def emit(self, event: BalancerEvent) -> None:
        instance = event.instance
        if isinstance(event, Ejected):
            logger.warning("ejected %s of %r: %s", instance.address, self.name, event.reason)
        elif isinstance(event, Restored):
            logger.info("took back %s of %r", instance.address, self.name)
        for listener in self.listeners:
            try:
                listener(event)
            except Exception:
                logger.exception("a balancer listener failed")

    def _blame(self, member: Member, outcome: Outcome) -> list[BalancerEvent]:
        member.failures += 1
        member.unreachable = outcome is Outcome.UNREACHABLE
        if not member.listed:
            return []
        self._suspects.add(member)
        limit = self.settings.eject_after
        if not limit or member.ejections or (member.failures < limit and not member.unreachable):
            return []
        if (
            not member.unreachable
            and sum(each.rotating for each in self._suspects) >= self.roster.selector.size
        ):
            # All are failing, so the fault is not an instance's, and all must share the load.
            spared = [each for each in self.roster.benched if each.ejections and not each.unreachable]
            for each in spared:
                each.ejections, each.ejected_until = 0, 0.0
                self.roster.place(each)
            return [Restored(each.instance) for each in spared]
        self._eject(member)
        reason = "it cannot be reached" if member.unreachable else f"{member.failures} calls in a row failed"
        return [Ejected(member.instance, reason)]

    def _eject(self, member: Member) -> None:
        first, longest = self.settings.eject_for, self.settings.eject_for_max
        member.ejected_until = self.clock() + min(
            first * 2.0 ** min(member.ejections, 32), max(first, longest)
        )
        member.ejections += 1
        self.roster.place(member)
        self._at(member.ejected_until, self._try_again, member)

    def _restore(self, member: Member) -> list[BalancerEvent]:
        ejected = member.ejections
        if ejected and not self.roster.selector.size:
            # All were out, as when this host lost its network. The first one back must not get every call.
            for each in list(self.roster.benched):
                self._try_again(each, each.ejected_until)
        member.failures = member.ejections = 0
        member.ejected_until, member.unreachable = 0.0, False
        self._suspects.discard(member)
        self.roster.place(member)
        return [Restored(member.instance)] if ejected else []

    def _try_again(self, member: Member, due: float) -> None:
        if member.ejected_until == due:
            member.ejected_until = 0.0
            self.roster.place(member)

    def _warm(self, member: Member, due: float) -> None:
        member.warmth += 1
        self.roster.place(member)
        if member.warmth < WARM_STEPS:
            self._at(due + self.settings.slow_start / (WARM_STEPS - 1), self._warm, member)

    def _at(self, due: float, action: Callable[[Member, float], None], member: Member) -> None:
        """Timers run in the next pick after they are due, so balancing needs no thread."""
        heapq.heappush(self._timers, (due, next(self._sequence), action, member))

    def _run_timers(self) -> None:
        now = self.clock()
        while self._timers and self._timers[0][0] <= now:
            due, _, action, member = heapq.heappop(self._timers)
            action(member, due)


def no_instances(snapshot: Snapshot | None, *, avoided: bool = False) -> NoInstancesError:
    assert snapshot
    name = snapshot.service_id
    if not snapshot.known:
        return NoInstancesError(f"unknown service {name!r}: the registry lists no instance of it")
    if not snapshot.instances:
        statuses = sorted(instance.status for instance in snapshot.all_instances)
        why = ", ".join(f"{len(list(same))} {status}" for status, same in itertools.groupby(statuses))
    elif not any(instance.weight for instance in snapshot.instances):
        why = "every weight is 0"
    else:
        why = "each was to be avoided" if avoided else "none passes the `match` and `filters` settings"
    return NoInstancesError(f"no instance of {name!r} may be called: {why}")
