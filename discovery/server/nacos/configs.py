"""Configuration entries. They are stored durably, and any node of a cluster announces a change."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import msgspec

from discovery.errors import ValidationError
from discovery.nacos import messages as m
from discovery.nacos.records import join_name
from discovery.protocol import LimitError
from discovery.server.access import Caller, Role
from discovery.server.database import RowKey, Transaction

from .naming import namespace_of

if TYPE_CHECKING:
    from discovery.server.app import Server

MAX_CONTENT_BYTES = 1024 * 1024
MAX_ENTRIES = 100_000

ConfigKey = tuple[str, str, str]
"""A namespace, a group and a data id."""


class Config(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, dict=True):
    content: str
    modified: float
    type: str = "text"
    encrypted_data_key: str = ""

    @functools.cached_property
    def md5(self) -> str:
        return m.content_md5(self.content)


def config_key(tenant: str | None, group: str | None, data_id: str) -> ConfigKey:
    m.check_config_key(data_id, group := group or m.DEFAULT_GROUP)
    return namespace_of(tenant), group, data_id


def name_of(key: RowKey) -> str:
    """What a token's service patterns are matched against."""
    return join_name(key[1], key[2])


def _role_to_write(key: ConfigKey) -> Role:
    """Configuration steers other apps, so it is an admin's. What Dubbo writes is part of registering."""
    _, group, data_id = key
    return "register" if group == "mapping" or ":provider:" in data_id or ":consumer:" in data_id else "admin"


class Configs:
    def __init__(self, server: "Server") -> None:
        self._server = server
        self._table = server.database.table("nacos-config", Config, 3, self._on_change)
        self.rows = self._table.rows
        self._listeners: dict[RowKey, set[Callable[[], None]]] = {}

    def get(self, caller: Caller, key: ConfigKey) -> Config | None:
        caller.require("read", key[0], name_of(key))
        return self.rows.get(key)

    def namespaces(self, caller: Caller) -> set[str]:
        found = set()
        for key in self.rows:
            if key[0] not in found and caller.may("read", key[0], name_of(key)):
                found.add(key[0])
        return found

    def is_outdated(self, caller: Caller, key: ConfigKey, md5: str | None) -> bool:
        config = self.get(caller, key)
        return (md5 or "") != (config.md5 if config else "")

    async def publish(
        self,
        caller: Caller,
        key: ConfigKey,
        content: str,
        cas_md5: str | None,
        extras: Mapping[str, str | None],
    ) -> bool:
        """Returns False if the entry exists, and is not the version `cas_md5`."""
        caller.require(_role_to_write(key), key[0], name_of(key))
        if not content.strip():
            raise ValidationError("content must not be blank")
        for name in ("betaIps", "tag", "grayName"):
            if extras.get(name):
                raise ValidationError(f"{name} is not supported: the entry would reach every client")
        kind, data_key = (extras.get("type") or "text")[:32], extras.get("encryptedDataKey") or ""
        if len(content.encode()) + len(data_key) > MAX_CONTENT_BYTES:
            raise LimitError(f"content has at most {MAX_CONTENT_BYTES} bytes")

        def change(transaction: Transaction) -> bool:
            old = transaction.get(self._table, key)
            if old and cas_md5 and cas_md5 != old.md5:
                return False
            if not old and len(self.rows) >= MAX_ENTRIES:
                raise LimitError(f"a server has at most {MAX_ENTRIES} configuration entries")
            if not old or old != Config(content, old.modified, kind, data_key):
                transaction.put(self._table, key, Config(content, time.time(), kind, data_key))
                self._server.history.note(transaction, caller, "publish-config", key[0], name_of(key))
            return True

        return await self._server.database.transact(change)

    async def remove(self, caller: Caller, key: ConfigKey) -> None:
        caller.require(_role_to_write(key), key[0], name_of(key))

        def change(transaction: Transaction) -> None:
            if transaction.get(self._table, key):
                transaction.put(self._table, key, None)
                self._server.history.note(transaction, caller, "remove-config", key[0], name_of(key))

        await self._server.database.transact(change)

    def listen(self, key: ConfigKey, listener: Callable[[], None]) -> None:
        self._listeners.setdefault(key, set()).add(listener)

    def unlisten(self, key: ConfigKey, listener: Callable[[], None]) -> None:
        self._listeners[key].discard(listener)
        if not self._listeners[key]:
            del self._listeners[key]

    def listeners(self, key: RowKey) -> int:
        return len(self._listeners.get(key, ()))

    def _on_change(self, key: RowKey, row: Config | None) -> None:
        for listener in self._listeners.get(key, ()):
            listener()
        self._server.registry.touch()
