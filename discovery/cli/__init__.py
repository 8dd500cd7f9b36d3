"""The `discovery` command."""

import importlib
import io
import sys

import typer

from discovery.cli.common import exit_code, say
from discovery.errors import DiscoveryError

# Each module has a Typer `app` that holds its commands.
_MODULES = ("serve", "run", "lookup", "steer", "manage", "doctor")


def main() -> None:
    app = typer.Typer(
        help="Run a service registry, look into one, and steer its traffic.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        add_completion=False,
    )
    for name in _MODULES:
        app.add_typer(importlib.import_module(f"discovery.cli.{name}").app)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows, for one, lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="discovery")
    except DiscoveryError as error:
        say(f"discovery: {error}", error=True)
        sys.exit(exit_code(error))
    except UnicodeEncodeError as error:  # an argument's stray bytes, on their way to the registry
        say(f"discovery: {error.object!r:.80} is not UTF-8 text", error=True)
        sys.exit(2)
