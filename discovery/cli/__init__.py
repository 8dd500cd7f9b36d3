"""The `discovery` command."""

import importlib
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
    try:
        app(prog_name="discovery")
    except DiscoveryError as error:
        say(f"discovery: {error}", error=True)
        sys.exit(exit_code(error))
