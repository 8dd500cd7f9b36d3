"""Who is asking, and what they may do."""

import fnmatch
import re
from typing import Annotated, Literal

import msgspec

from discovery.errors import AuthError, ValidationError
from discovery.model import MAX_NAME_LENGTH

Role = Literal["read", "register", "admin"]
_RANK: dict[Role, int] = {"read": 0, "register": 1, "admin": 2}
_NAMESPACE = re.compile(r"\w[\w.-]{0,127}", re.ASCII).fullmatch

Patterns = Annotated[
    tuple[Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME_LENGTH)], ...],
    msgspec.Meta(max_length=1000),
]


class Grant(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a token allows. Each role includes those before it. Patterns are as in a shell; none means all."""

    name: Annotated[str, msgspec.Meta(pattern=r"^[\w@.-]+$", max_length=128)]
    role: Role
    namespaces: Patterns = ()
    services: Patterns = ()

    @property
    def unlimited(self) -> bool:
        return not self.namespaces and not self.services


class Caller(msgspec.Struct, frozen=True):
    grant: Grant
    address: str = ""
    digest: str | None = None
    """Of the token, if one was needed."""

    @property
    def name(self) -> str:
        return self.grant.name

    def may(self, role: Role, namespace: str | None = None, service: str | None = None) -> bool:
        """A namespace or service of None is not looked at."""
        grant = self.grant
        return (
            _RANK[grant.role] >= _RANK[role]
            and (namespace is None or not grant.namespaces or _matches(namespace, grant.namespaces))
            and (service is None or not grant.services or _matches(service, grant.services))
        )

    def require(self, role: Role, namespace: str | None = None, service: str | None = None) -> None:
        if not self.may(role, namespace, service):
            what = f" for the service {service!r:.300}" if service else ""
            where = f" in the namespace {namespace!r:.300}" if namespace else ""
            raise AuthError(f"the token {self.name!r} lacks the role {role}{what}{where}")

    def require_unlimited(self, role: Role) -> None:
        """For what concerns the whole server."""
        self.require(role)
        if not self.grant.unlimited:
            raise AuthError(f"the token {self.name!r} is limited to some namespaces or services")


SERVER = Caller(Grant(name="server", role="admin"))


def check_namespace(namespace: str) -> str:
    if not _NAMESPACE(namespace):
        raise ValidationError(f"namespace must be 1 to 128 letters, digits and _ . -; got {namespace!r:.80}")
    return namespace


def check_service(name: str) -> str:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValidationError(
            f"service must be a name of 1 to {MAX_NAME_LENGTH} characters; got {name!r:.80}"
        )
    return name


def _matches(name: str, patterns: Patterns) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
