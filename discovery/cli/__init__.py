"""The `discovery` command."""

import importlib
import sys

import typer

from discovery.errors import ConfigurationError, DiscoveryError, ValidationError

# Each module has a Typer `app` that holds its commands.
_MODULES = ("serve", "run")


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
        print(f"discovery: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigurationError | ValidationError) else 1)
