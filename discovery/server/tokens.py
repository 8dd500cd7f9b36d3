"""Tokens: those in the configuration and those in the store. Only their digests are kept."""

import hashlib
import logging
import os
import re
import secrets
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import get_args

import msgspec

from discovery.errors import ConfigurationError, NotRegisteredError, ValidationError
from discovery.protocol import StorageError, UnauthenticatedError
from discovery.server.access import SERVER, Caller, Grant, Role
from discovery.server.database import Database, Transaction
from discovery.server.events import Bus
from discovery.server.history import History

logger = logging.getLogger("discovery.server")

MIN_TOKEN_LENGTH = 8
_ANYONE = Grant(name="anonymous", role="admin")


class TokensChanged(msgspec.Struct):
    """Doors close the connections whose callers are no longer `Tokens.valid`."""


def digest_of(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Tokens:
    def __init__(
        self, database: Database, history: History, bus: Bus, configured: Mapping[str, Grant], exposed: bool
    ) -> None:
        self._database, self._history = database, history
        self._configured, self._exposed = configured, exposed
        self.table = database.table("token", Grant, 1, lambda key, grant: bus.emit(TokensChanged()))
        self._changes = database.table("token-changes", int, 0)

    @property
    def required(self) -> bool:
        """Only a server on loopback that has no token at all is open."""
        return self._exposed or bool(self._configured or self.table.rows)

    def authenticate(self, token: str | None, address: str = "") -> Caller:
        if not self.required:
            return Caller(_ANYONE, address)
        if not token:
            raise UnauthenticatedError(
                "this registry needs a token: set DISCOVERY_TOKEN, or send it as a Bearer"
            )
        if not (grant := self._find(digest := digest_of(token))):
            raise UnauthenticatedError("the token is not valid")
        return Caller(grant, address, digest)

    def valid(self, caller: Caller) -> bool:
        """Whether a caller who was let in earlier would be now."""
        return self._find(caller.digest) == caller.grant if caller.digest else not self.required

    def confirm(self, caller: Caller) -> None:
        if not self.valid(caller):
            raise UnauthenticatedError("the token is no longer valid")

    def check_additions(self, grants: Sequence[Grant]) -> None:
        if grants and not self.required and not any(map(_is_root, grants)):
            raise ValidationError(
                "the first token ends open access, so its role must be admin, with no limits"
            )

    def grants(self, caller: Caller) -> list[tuple[Grant, bool]]:
        """Each grant, and whether it comes from the configuration."""
        caller.require_unlimited("admin")
        stored = [(grant, False) for grant in self.table.rows.values()]
        return [(grant, True) for grant in self._configured.values()] + stored

    async def create(self, caller: Caller, grant: Grant, token: str | None = None) -> str:
        secret = token or _new_token()

        def change(transaction: Transaction) -> None:
            self._take_turn(transaction)
            known = [other for other, _ in self.grants(caller)]
            if any(other.name == grant.name for other in known):
                raise ValidationError(f"name {grant.name!r} belongs to another token")
            self.check_additions([grant])
            transaction.put(self.table, (digest_of(secret),), grant)
            self._history.note(transaction, caller, "create-token", detail=f"{grant.name} ({grant.role})")

        await self._database.transact(change)
        return secret

    async def revoke(self, caller: Caller, name: str) -> None:
        def change(transaction: Transaction) -> None:
            self._take_turn(transaction)
            others = [grant for grant, configured in self.grants(caller) if configured or grant.name != name]
            keys = [key for key, grant in self.table.rows.items() if grant.name == name]
            if not keys and any(grant.name == name for grant in others):
                raise ValidationError(f"the token {name!r} is in the server's configuration: remove it there")
            if not keys:
                raise NotRegisteredError(f"there is no token named {name!r:.200}")
            if any(_is_root(self.table.rows[key]) for key in keys) and not any(map(_is_root, others)):
                raise ValidationError(f"{name!r} is the last admin token: create another first")
            for key in keys:
                transaction.put(self.table, key, None)
            self._history.note(transaction, caller, "revoke-token", detail=name)

        await self._database.transact(change)

    async def bootstrap(self, path: Path) -> None:
        """Give an exposed server that has no admin token one, in a file that only its user can read."""
        known = [grant for grant, _ in self.grants(SERVER)]
        if not self._exposed or any(map(_is_root, known)):
            return
        name = "root" if any(grant.name == "admin" for grant in known) else "admin"
        token = _new_token()
        try:  # the file first: a token that is stored and was never shown would lock everyone out
            path.unlink(missing_ok=True)
            with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                print(token, file=file, flush=True)
                os.fsync(file.fileno())
        except OSError as error:
            raise StorageError(f"cannot write the admin token to {path}: {error}") from None
        try:
            await self.create(SERVER, Grant(name=name, role="admin"), token)
        except ValidationError:  # another node of the cluster was first
            path.unlink()
        else:
            logger.warning("created an admin token: copy it from %s, and then delete that file", path)

    def _take_turn(self, transaction: Transaction) -> None:
        """The rules span all tokens, so two nodes' changes must conflict even if their rows differ."""
        transaction.put(self._changes, (), (transaction.get(self._changes, ()) or 0) + 1)

    def _find(self, digest: str) -> Grant | None:
        return self._configured.get(digest) or self.table.rows.get((digest,))


def _new_token() -> str:
    return f"dsc_{secrets.token_urlsafe(32)}"


def _is_root(grant: Grant) -> bool:
    return grant.role == "admin" and grant.unlimited


class _Listed(Grant, frozen=True, kw_only=True):
    token: str | None = None
    sha256: str | None = None


def configured_tokens(environment: Mapping[str, str], tokens_file: Path | None) -> dict[str, Grant]:
    """Grants by digest, from `DISCOVERY_SERVER_<ROLE>_TOKEN`, its `_FILE` twin, and a TOML file."""
    grants: dict[str, Grant] = {}
    for digest, grant in (*_from_variables(environment), *(_from_file(tokens_file) if tokens_file else ())):
        if digest in grants:
            raise ConfigurationError(f"the tokens {grants[digest].name!r} and {grant.name!r} are the same")
        grants[digest] = grant
    return grants


def _from_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, Grant]]:
    for role in get_args(Role):
        variable = f"DISCOVERY_SERVER_{role.upper()}_TOKEN"
        if token := environment.get(variable, "").strip():
            yield _checked_digest(token, variable), Grant(name=role, role=role)
        elif path := environment.get(f"{variable}_FILE"):
            yield _checked_digest(read_text(Path(path)).strip(), path), Grant(name=role, role=role)


def _from_file(path: Path) -> Iterator[tuple[str, Grant]]:
    try:
        tables = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f"cannot read {path}: {error}") from None
    if not tables:
        raise ConfigurationError(f"{path} lists no token")
    for name, table in tables.items():
        where = f"[{name}] in {path}"
        try:
            fields = msgspec.convert(table, dict[str, object]) | {"name": name}
            listed = msgspec.convert(fields, _Listed)
        except msgspec.ValidationError as error:
            raise ConfigurationError(f"bad token {where}: {error}") from None
        if (listed.token is None) == (listed.sha256 is None):
            raise ConfigurationError(f"{where} needs either token or sha256")
        if listed.sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", listed.sha256):
            raise ConfigurationError(f"the sha256 of {where} must be 64 hexadecimal digits")
        digest = listed.sha256.lower() if listed.sha256 else _checked_digest(listed.token or "", where)
        yield (
            digest,
            Grant(name=name, role=listed.role, namespaces=listed.namespaces, services=listed.services),
        )


def _checked_digest(token: str, where: str) -> str:
    if len(token) < MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        raise ConfigurationError(
            f"the token in {where} must be {MIN_TOKEN_LENGTH} or more ASCII characters on one line"
        )
    return digest_of(token)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigurationError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}") from None
