"""Every setting, with its type and default. `discovery.config` reads them."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from discovery.balancing.settings import BalancingSettings
from discovery.model import DEFAULT_NAMESPACE, MAX_WEIGHT
from discovery.url import mask

Port = Annotated[int, Meta(ge=1, le=65535)]
Seconds = Annotated[float, Meta(ge=0, le=365 * 24 * 3600)]
Interval = Annotated[float, Meta(gt=0, le=24 * 3600)]


class Settings(BalancingSettings, frozen=True, kw_only=True, forbid_unknown_fields=True):
    enabled: bool = True

    # The registry
    url: Annotated[tuple[str, ...], Meta(min_length=1)] = ("native://127.0.0.1:7750",)
    namespace: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}\Z")] = DEFAULT_NAMESPACE
    token: str | None = None
    username: str | None = None
    password: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    timeout: Interval = 3.0
    trust_env: bool = False
    static: dict[str, str | list[str | dict[str, Any]]] = {}
    composite: Literal["merge", "first"] = "merge"
    sources: dict[str, str] = {}

    # This app's entry
    name: str | None = None
    instance_id: str | None = None
    metadata: dict[str, str] = {}
    weight: Annotated[float, Meta(ge=0, le=MAX_WEIGHT)] = 1.0
    secure: bool = False
    advertise_host: str | None = None
    advertise_port: Port | None = None
    advertise_network: str | None = None
    advertise_interface: str | None = None
    management_port: Port | None = None

    # Its lifecycle
    auto_register: bool = True
    fail_fast: bool = False
    drain: Seconds | None = None
    health_path: str | None = "/health"
    health_interval: Interval = 1.0
    health_timeout: Interval = 2.0

    # The cache
    hold_back: Seconds | None = None
    disk_cache: bool = True
    cache_dir: str | None = None
    cache_max_age: Seconds = 24 * 3600.0

    # Calling by name: these, and the inherited ones
    services: dict[str, dict[str, Any]] = {}
    """Balancing settings by service, over the global ones."""
    balanced_hosts: tuple[str, ...] = ()
    plain_hosts: tuple[str, ...] = ()
    metrics: bool = False

    def masked(self) -> dict[str, Any]:
        """The values by name, safe to show."""
        values = {name: getattr(self, name) for name in self.__struct_fields__}
        secrets = {name: "***" for name in ("token", "password") if values[name]}
        return values | secrets | {"url": tuple(map(mask, self.url))}

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in self.masked().items())})"

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return list(self.masked().items())
