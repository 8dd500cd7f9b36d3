"""Commands for what the native server stores: its history, its tokens, and all of it as JSON."""

import json
from datetime import datetime
from typing import Annotated
from urllib.parse import quote

import typer

from discovery.cli.common import Json, Namespace, Url, print_json, print_table, say
from discovery.cli.rest import Rest

app = typer.Typer()
tokens = typer.Typer(help="Create, list and revoke access tokens.", no_args_is_help=True)
app.add_typer(tokens, name="token")


@app.command()
def history(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Only this service.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 50,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Show who changed what, newest first."""
    items = Rest(url, namespace).call("GET", "/v1/history", service=name, limit=limit)["items"]
    if as_json:
        return print_json(items)
    fields = ("who", "action", "service", "instance_id", "detail")
    rows = [
        (f"{datetime.fromtimestamp(item['time']):%Y-%m-%d %X}", *(item.get(field) or "" for field in fields))
        for item in items
    ]
    return print_table(("TIME", "WHO", "ACTION", "SERVICE", "ID", "DETAIL"), rows)


@app.command()
def export(url: Url = None) -> None:
    """Print everything that the server stores, as JSON."""
    print(json.dumps(Rest(url, None).call("GET", "/v1/export"), indent=1))


@app.command("import")
def import_(
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="An export, or - for standard input.")],
    url: Url = None,
) -> None:
    """Add an export's rows to the server, all or none."""
    say(f"Imported {Rest(url, None).call('POST', '/v1/import', file.read())['rows']} rows.")


@tokens.command()
def create(
    name: Annotated[str, typer.Argument(help="What the history calls its holder.")],
    role: Annotated[str, typer.Option(help="read, register or admin.")] = "read",
    namespace: Annotated[list[str] | None, typer.Option(help="Limit it to these; can be repeated.")] = None,
    service: Annotated[list[str] | None, typer.Option(help="Limit it to these; can be repeated.")] = None,
    url: Url = None,
) -> None:
    """Print a new token. It is not shown again."""
    grant = {"name": name, "role": role, "namespaces": namespace or [], "services": service or []}
    say(Rest(url, None).call("POST", "/v1/tokens", grant)["token"])


@tokens.command("list")
def list_(url: Url = None, as_json: Json = False) -> None:
    """List the tokens, without their secrets."""
    grants = Rest(url, None).call("GET", "/v1/tokens")
    if as_json:
        return print_json(grants)
    rows = [
        (each["name"], each["role"], *(",".join(each[key]) or "all" for key in ("namespaces", "services")))
        for each in grants
    ]
    return print_table(("NAME", "ROLE", "NAMESPACES", "SERVICES"), rows)


@tokens.command()
def revoke(name: str, url: Url = None) -> None:
    """Delete a token, and close the connections that use it."""
    Rest(url, None).call("DELETE", f"/v1/tokens/{quote(name, safe='')}")
    say(f"Revoked {name}.")
