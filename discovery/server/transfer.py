"""Export and import of everything that is stored, whatever the store."""

from typing import TYPE_CHECKING

import msgspec

from discovery.errors import ValidationError
from discovery.server.access import Caller
from discovery.server.database import RowKey, Transaction, split_key

if TYPE_CHECKING:
    from discovery.server.app import Server

VERSION = 1


class Row(msgspec.Struct, forbid_unknown_fields=True):
    table: str
    key: RowKey
    value: msgspec.Raw


class Export(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    rows: list[Row]


def export_all(server: "Server", caller: Caller) -> Export:
    caller.require_unlimited("admin")
    items = sorted(server.database.items.values())
    return Export(VERSION, [Row(*split_key(item.key), msgspec.Raw(item.value or b"")) for item in items])


async def import_all(server: "Server", caller: Caller, export: Export) -> None:
    """Every row is checked before any is written."""
    caller.require_unlimited("admin")
    if export.version != VERSION:
        raise ValidationError(f"version is {export.version}; this server reads {VERSION}")
    rows = []
    for number, row in enumerate(export.rows):
        if not (table := server.database.tables.get(row.table)):
            raise ValidationError(
                f"rows[{number}] is for the table {row.table!r:.80}, which this server lacks: "
                "start it with the options of the one that made the export, such as --nacos-port"
            )
        try:
            value = table.parse(row.key, row.value)
            if table is server.persistent.table and value.instance.key != row.key[1:]:
                raise msgspec.ValidationError("the key must name the instance's service and id")
            rows.append((table, row.key, value))
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValidationError(f"rows[{number}] is not valid: {error}") from None
    server.tokens.check_additions([value for table, _, value in rows if table is server.tokens.table])

    def change(transaction: Transaction) -> None:
        for table, key, value in rows:
            transaction.put(table, key, value)
        server.history.note(transaction, caller, "import", detail=f"{len(rows)} rows")

    await server.database.transact(change)
