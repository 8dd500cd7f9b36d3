"""An instance as a balancer sees it: the registry's record, and what calls to it have shown."""

import math

from discovery.model import ServiceInstance

LATENCY_DECAY_SECONDS = 5.0
WARM_STEPS = 10
_MIN_WEIGHT = 1e-9  # so that its inverse is finite


class Member:
    """It lasts while the instance is listed at one address. A strategy of your own chooses among these."""

    __slots__ = (
        "_latency",
        "_measured_at",
        "active",
        "broke_at",
        "ejected_until",
        "ejections",
        "failures",
        "instance",
        "listed",
        "rotating",
        "sick",
        "unreachable",
        "warmth",
        "weight",
    )

    def __init__(self, instance: ServiceInstance, warmth: int = WARM_STEPS) -> None:
        self.instance = instance
        self.warmth = warmth
        self.weight = self.due_weight()
        """The instance's weight, or a part of it during a slow start."""
        self.active = 0
        """Calls from this process that are in flight."""
        self.listed = True
        self.rotating = False
        """Whether the strategies have it."""
        self.failures = 0
        """In a row."""
        self.ejections = 0
        """In a row. While there are any, a member in rotation is on trial."""
        self.ejected_until = 0.0
        self.unreachable = False
        """Its last failure was to connect."""
        self.sick = False
        """Its active health check fails."""
        self.broke_at = -math.inf
        self._latency = 0.0
        self._measured_at = -math.inf

    def due_weight(self) -> float:
        return max(self.instance.weight * (self.warmth / WARM_STEPS), _MIN_WEIGHT)

    def latency(self, now: float) -> float:
        """Peak EWMA in seconds; 0 if unmeasured. It fades while unused, so a slow instance is tried again."""
        return self._latency * math.exp((self._measured_at - now) / LATENCY_DECAY_SECONDS)

    def measure(self, seconds: float, now: float) -> None:
        kept = math.exp(min(0.0, self._measured_at - now) / LATENCY_DECAY_SECONDS)
        self._latency = max(seconds, self._latency * kept + seconds * (1 - kept))
        self._measured_at = now

    def __repr__(self) -> str:
        return f"<Member {self.instance.instance_id} weight={self.weight:g} active={self.active}>"
