"""What the commands that talk to a registry share: options, and output that is safe for a terminal."""

import json
import logging
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
import typer

from discovery import (
    AuthError,
    ConfigurationError,
    Discovery,
    DiscoveryError,
    RegistryUnavailableError,
    ValidationError,
)

Url = Annotated[str | None, typer.Option(help="The registry. By default, as configured.", show_default=False)]
Namespace = Annotated[str | None, typer.Option(help="By default, as configured.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Name = Annotated[str, typer.Argument(help="The service.", metavar="NAME")]
InstanceId = Annotated[
    str, typer.Argument(help="The instance, as `discovery instances` shows it.", metavar="ID")
]


def connect(url: str | None, namespace: str | None) -> Discovery:
    """An operator wants what the registry says now, whatever an app's settings turn off or keep."""
    logging.getLogger("discovery.cache").setLevel(logging.ERROR)  # the command reports an outage itself
    return Discovery(url, namespace=namespace, enabled=True, disk_cache=False, hold_back=0)


def exit_code(error: DiscoveryError) -> int:
    codes = {ConfigurationError: 2, ValidationError: 2, RegistryUnavailableError: 3, AuthError: 4}
    return next((code for kind, code in codes.items() if isinstance(error, kind)), 1)


def harmless(value: object) -> str:
    """Control characters as escapes: names come from anyone who can register."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(line: str, *, error: bool = False) -> None:
    print(harmless(line), file=sys.stderr if error else sys.stdout, flush=True)


def print_json(value: Any) -> None:
    """One line, in ASCII, so that no control character reaches a terminal."""
    print(json.dumps(msgspec.to_builtins(value)), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns: nothing is cut or wrapped, so an id can be copied, and 10,000 rows print at once."""
    lines = [list(header), *([harmless(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
