"""What operators have decided, and how that changes an instance as callers see it."""

from typing import Any, Literal, Self

import msgspec

from discovery.balancing.settings import STRATEGIES
from discovery.errors import ValidationError
from discovery.model import NO_POLICY, Policy, ServiceInstance, Status, check_metadata, check_weight

MAX_SPLITS = 32


class Override(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The decisions about one instance id. They outlive the instance."""

    drained: bool = False
    drained_version: str | None = None
    """The drain is for this `version` alone: a new release on the same address starts afresh."""
    weight: float | None = None
    metadata: dict[str, str] = {}
    decision: Literal["approved", "rejected"] | None = None
    approved_address: str | None = None
    lapsing: tuple[str, ...] = ()
    """What ends soon after the instance has left: `drained`, `weight` or `metadata.KEY`."""
    away_since: float | None = None

    def __post_init__(self) -> None:
        check_weight(self.weight or 0)
        check_metadata(self.metadata)

    def amend(self, **fields: Any) -> Self:
        """A field that is decided afresh no longer lapses."""
        lapsing = tuple(each for each in self.lapsing if each.partition(".")[0] not in fields)
        return msgspec.structs.replace(self, **{"away_since": None, "lapsing": lapsing, **fields})

    def drains(self, instance: ServiceInstance) -> bool:
        return self.drained and instance.metadata.get("version") == self.drained_version


class ServiceRules(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    policy: Policy = NO_POLICY
    approved: bool = False
    """Every instance counts as approved, unless it was rejected."""
    away_since: float | None = None

    def __post_init__(self) -> None:
        strategy, splits = self.policy.strategy, self.policy.splits
        if strategy is not None and strategy not in STRATEGIES:
            raise ValidationError(f"strategy must be one of {', '.join(STRATEGIES)}; got {strategy!r:.80}")
        if len(splits) > MAX_SPLITS:
            raise ValidationError(f"a service has at most {MAX_SPLITS} splits")
        if (total := sum(split.percent for split in splits)) > 100 + 1e-9:
            raise ValidationError(f"percent would bring the service's splits to {total:g}, which is over 100")
        for split in splits:
            check_metadata({split.key: split.value})


NO_OVERRIDE = Override()
NO_RULES = ServiceRules()


def govern(instance: ServiceInstance, override: Override, *, needs_approval: bool) -> ServiceInstance:
    status = instance.status
    if override.decision == "rejected":
        status = Status.REJECTED
    elif needs_approval and override.approved_address != instance.address:
        status = Status.PENDING
    elif override.drains(instance):
        status = Status.OUT_OF_SERVICE
    return msgspec.structs.replace(
        instance,
        status=status,
        weight=instance.weight if override.weight is None else override.weight,
        metadata=instance.metadata | override.metadata,
    )
