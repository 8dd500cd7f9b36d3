"""Configuration entries on the server's own REST API, for the console. Read-only."""

from typing import TYPE_CHECKING

import msgspec

from discovery.errors import NotRegisteredError
from discovery.server.database import RowKey
from discovery.server.doors.fleet import Page, Paging
from discovery.server.doors.routes import Call, Routes

from .configs import Configs, config_key, name_of

if TYPE_CHECKING:
    from discovery.server.app import Server


class ConfigView(msgspec.Struct, omit_defaults=True):
    group: str
    data_id: str
    type: str
    md5: str
    size: int
    modified: float
    listeners: int
    """On this node."""
    content: str | None = None


def add_routes(server: "Server", configs: Configs) -> None:
    routes = Routes()

    def view(key: RowKey) -> ConfigView:
        row = configs.rows[key]
        return ConfigView(
            key[1], key[2], row.type, row.md5, len(row.content), row.modified, configs.listeners(key)
        )

    @routes.add("GET", "/v1/configs")
    async def list_configs(call: Call, query: Paging) -> Page[ConfigView]:
        """Nacos configuration entries, without their content."""
        call.caller.require("read", call.namespace)
        found = [
            key
            for key in configs.rows
            if key[0] == call.namespace
            and call.caller.may("read", None, name_of(key))
            and query.matches(*key[1:])
        ]
        return query.page(sorted(found), view)

    @routes.add("GET", "/v1/configs/{group}/{data_id}")
    async def get_config(call: Call) -> ConfigView:
        """One Nacos configuration entry."""
        key = config_key(call.namespace, call.request.match_info["group"], call.request.match_info["data_id"])
        if not (row := configs.get(call.caller, key)):
            raise NotRegisteredError(f"there is no configuration entry {name_of(key)!r}")
        return msgspec.structs.replace(view(key), content=row.content)

    for route in routes:
        route.add_to(server)
