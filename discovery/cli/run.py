"""`discovery run`."""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from discovery import config
from discovery.errors import UnsupportedError
from discovery.facade import Discovery

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    name: Annotated[str | None, typer.Option(help="The service's name.")] = None,
    url: Annotated[str | None, typer.Option(help="The registry.")] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port to advertise, if it has several or none.")
    ] = None,
    health_path: Annotated[
        str | None,
        typer.Option(help="A page that must answer with 2xx or 3xx; empty to check only the port."),
    ] = None,
    drain: Annotated[
        float | None, typer.Option(min=0, help="Seconds between deregistering and stopping the command.")
    ] = None,
) -> None:
    """Run any program, list it while it is healthy, and drain it before it stops."""
    if os.name != "posix":
        raise UnsupportedError("`discovery run` needs Linux or macOS")
    from discovery.lifecycle import AutoServiceRegistration
    from discovery.lifecycle.keeper.wire import RUN_NAME
    from discovery.lifecycle.supervisor import Supervisor

    shared = {"name": name, "url": url, "advertise_port": port, "drain": drain}
    settings, origins = config.load(shared | {"health_path": health_path})
    # A hook or a balanced client inside the command reads these.
    environment = {
        config.PREFIX + key.upper(): str(value) for key, value in shared.items() if value is not None
    }
    if not (settings.enabled and settings.auto_register):
        with _starting(command[0]):
            os.execvpe(command[0], command, os.environ | environment)
    environment[RUN_NAME] = name or ""

    logger = logging.getLogger("discovery")
    logger.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("discovery: %(message)s"))
    logger.setLevel(logging.INFO)
    with Discovery(settings=settings) as discovery:
        AutoServiceRegistration(discovery).check_registry()
        with _starting(command[0]):
            status = Supervisor(discovery, strict_health="health_path" in origins).run(command, environment)
    raise typer.Exit(status)


@contextlib.contextmanager
def _starting(program: str) -> Iterator[None]:
    """Fail as a shell does."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        print(f"discovery: cannot run {program}: {error.strerror}", file=sys.stderr)
        raise typer.Exit(127 if error.errno == errno.ENOENT else 126) from None
