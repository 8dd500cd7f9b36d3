"""`discovery run`."""

import typer

app = typer.Typer()
