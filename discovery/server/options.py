"""How a server is configured."""

from pathlib import Path
from typing import Annotated

import msgspec

from discovery.protocol import DEFAULT_PORT

Count = Annotated[int, msgspec.Meta(ge=1)]


class Limits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    connections: Count = 20_000
    connections_per_address: Count = 10_000
    registrations: Count = 200_000
    """On one connection. Leases count as one connection, and so do persistent instances."""
    subscriptions: Count = 100_000
    """On one connection."""


class Options(msgspec.Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    data_dir: Path | None = None
    review: bool = False
    mirror: tuple[str, ...] = ()
    limits: Limits = Limits()
    expire_after: float = 7 * 24 * 3600
    """Seconds for which the governance of an absent instance or an empty service is kept."""

    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None

    nacos_port: int | None = None

    etcd: str | None = None
    advertise: str | None = None

    def __repr__(self) -> str:
        return f"<Options for {self.host}:{self.port}>"  # URLs and passwords stay out of logs
