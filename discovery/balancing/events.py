"""What a balancer tells its listeners."""

import enum

import msgspec

from discovery.model import ServiceInstance


class Outcome(enum.StrEnum):
    SUCCESS = "success"
    FAILURE = "failure"
    """The instance answered that it failed."""
    BROKEN = "broken"
    """No whole answer came, and the instance may have acted on the request."""
    UNREACHABLE = "unreachable"
    """The request was never sent."""
    ABANDONED = "abandoned"
    """The caller gave up, or failed on its own side. It says nothing of the instance."""


class BalancerEvent(msgspec.Struct, frozen=True):
    instance: ServiceInstance


class Picked(BalancerEvent, frozen=True):
    """The instance was chosen, for a call or for its retry."""


class Finished(BalancerEvent, frozen=True):
    """One attempt ended."""

    outcome: Outcome
    seconds: float


class Retried(BalancerEvent, frozen=True):
    """A call failed on this instance, and goes to another."""

    reason: str


class Ejected(BalancerEvent, frozen=True):
    reason: str


class Restored(BalancerEvent, frozen=True):
    """An ejected instance is back."""
