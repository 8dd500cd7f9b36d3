"""`discovery serve`."""

import typer

app = typer.Typer()
