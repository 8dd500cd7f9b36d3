"""The settings that can be given globally and per service. docs/load-balancing.md explains each."""

from typing import Annotated

from msgspec import Meta, Struct

from discovery.model import Split

STRATEGIES = ("round_robin", "random", "least_requests", "peak_ewma", "consistent_hash")
"""The built-in strategies, and the only ones that a registry may name. The first is the default."""

_FUNCTION = r"[\w.]+:[\w.]+"

Count = Annotated[int, Meta(ge=0, le=1_000_000)]
Duration = Annotated[float, Meta(gt=0, le=24 * 3600)]
HttpStatus = Annotated[int, Meta(ge=400, le=599)]


class BalancingSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # Choosing
    strategy: Annotated[str, Meta(pattern=rf"^({'|'.join(STRATEGIES)}|{_FUNCTION})\Z")] | None = None
    slow_start: Annotated[float, Meta(ge=0, le=24 * 3600)] = 0.0
    key_header: str = "X-Discovery-Key"
    key_cookie: str | None = None

    # Narrowing
    match: dict[str, str] = {}
    filters: tuple[Annotated[str, Meta(pattern=rf"^{_FUNCTION}\Z")], ...] = ()
    hint_header: str = "X-Discovery-Hint"
    splits: tuple[Split, ...] = ()
    zone: str | None = None
    zone_min_instances: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    subset: Count = 0

    # Retrying
    retries: Annotated[int, Meta(ge=0, le=100)] = 2
    retry_methods: tuple[str, ...] = ("GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE")
    retry_statuses: tuple[HttpStatus, ...] = (502, 503, 504)
    retry_budget: Annotated[float, Meta(ge=0, le=100)] = 0.2
    retry_reserve: Count = 30
    connect_timeout: Duration = 1.2
    """Just over the second after which TCP sends a lost SYN again."""
    attempt_timeout: Duration | None = None

    # Ejecting
    eject_after: Count = 5
    eject_statuses: tuple[HttpStatus, ...] = (500, 502, 503, 504)
    eject_for: Duration = 1.0
    eject_for_max: Duration = 10.0
    probe: Annotated[str, Meta(pattern=r"^(tcp|/[!-~]*)\Z")] | None = None
    probe_interval: Duration = 5.0
    probe_timeout: Duration = 2.0

    tls_name: str | None = None
