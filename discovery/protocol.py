"""The native protocol's messages, shared by the server and its client. `docs/protocol.md` describes them."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from discovery.errors import (
    AuthError,
    ConfigurationError,
    DiscoveryError,
    NotRegisteredError,
    RegistryUnavailableError,
    UnsupportedError,
    ValidationError,
)
from discovery.model import Policy, Registration, ServiceInstance
from discovery.url import RegistryUrl

DEFAULT_PORT = 7750
CONNECT_PATH = "/v1/connect"

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
MAX_BATCH = 10_000
MAX_BUNDLE_BYTES = 1024 * 1024
MAX_BUNDLE = 1000
"""A bundle is several requests in one message, as an array."""

CLOSE_MOVE = 1012
"""The WebSocket close code by which a server sends its clients to another."""

Key = tuple[str, str]
"""A service's name and an instance's id."""


class UnauthenticatedError(AuthError):
    """The token is missing or unknown, as opposed to too weak."""


class LimitError(ValidationError):
    """The request is well formed, and past one of the server's limits."""


class StorageError(DiscoveryError):
    """The server cannot read or write its data."""


# Each error's code and HTTP status. A subclass stands ahead of its base.
ERRORS: dict[str, tuple[type[DiscoveryError], int]] = {
    "limit": (LimitError, 413),
    "invalid": (ValidationError, 400),
    "unauthenticated": (UnauthenticatedError, 401),
    "forbidden": (AuthError, 403),
    "not_found": (NotRegisteredError, 404),
    "unsupported": (UnsupportedError, 501),
    "unavailable": (RegistryUnavailableError, 503),
    "storage": (StorageError, 507),
    "internal": (DiscoveryError, 500),
}


def authorization(url: RegistryUrl) -> dict[str, str]:
    """The headers that carry a client's token, which may also stand where a URL's login does."""
    token = url.token or url.password or url.username
    if token and not (token.isascii() and token.isprintable()):
        raise ConfigurationError(f"the token for {url} must be printable ASCII text")
    return {"Authorization": f"Bearer {token}"} if token else {}


class Problem(msgspec.Struct):
    """Why a request was refused."""

    code: str
    message: str

    @classmethod
    def of(cls, error: DiscoveryError) -> "Problem":
        return cls(next(code for code, (kind, _) in ERRORS.items() if isinstance(error, kind)), str(error))

    @property
    def http_status(self) -> int:
        return ERRORS[self.code][1]

    def to_error(self) -> DiscoveryError:
        return ERRORS.get(self.code, ERRORS["internal"])[0](self.message)


class Check(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A health check that the server runs against the instance's own host and port."""

    kind: Literal["tcp", "http"] = "tcp"
    path: Annotated[str, Meta(pattern=r"^/[!-~]*$", max_length=2048)] = "/"
    interval: Annotated[float, Meta(ge=0.1, le=3600)] = 5.0
    timeout: Annotated[float, Meta(ge=0.1, le=60)] = 2.0


class Persistent(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An instance that stays until it is removed."""

    instance: Registration
    check: Check | None = None


# From the client


class Request(msgspec.Struct, tag_field="op", tag=str.lower, forbid_unknown_fields=True, gc=False):
    id: int


class Publish(Request):
    instances: list[Registration]


class Cancel(Request):
    instances: list[Key]


class Persist(Request):
    instances: list[Persistent]


class Forget(Request):
    instances: list[Key]


class Subscribe(Request):
    service: str


class Unsubscribe(Request):
    service: str


class Query(Request):
    service: str


class List(Request):
    pass


class Drain(Request):
    service: str
    instance_id: str
    drained: bool = True


AnyRequest = Publish | Cancel | Persist | Forget | Subscribe | Unsubscribe | Query | List | Drain


# From the server


class Message(msgspec.Struct, tag_field="op", tag=str.lower, omit_defaults=True, gc=False):
    pass


class Reply(Message):
    id: int | None
    error: Problem | None = None
    instances: list[ServiceInstance] | None = None
    services: list[str] | None = None


class Instances(Message):
    """A push about one service: its whole list if `full`, else what changed."""

    service: str
    revision: int
    full: bool = False
    changed: list[ServiceInstance] = []
    removed: list[str] = []
    policy: Policy | None = None
    stale: bool = False


class Services(Message):
    """A push about the names of the services, for a subscriber to `*`."""

    revision: int
    full: bool = False
    changed: list[str] = []
    removed: list[str] = []
    stale: bool = False


class Health(Message):
    """Sent when the server becomes stale or current, and on connecting to a stale one."""

    stale: bool


AnyMessage = Reply | Instances | Services | Health
