"""`discovery serve`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from discovery.errors import ConfigurationError
from discovery.protocol import DEFAULT_PORT

app = typer.Typer()


def _option(variable: str | None, text: str, panel: str | None = None, **more: Any) -> Any:
    # Ports have no variable: Kubernetes sets `<SERVICE>_PORT` in every pod.
    envvar = variable and f"DISCOVERY_SERVER_{variable}"
    return typer.Option(help=text, envvar=envvar, show_envvar=False, rich_help_panel=panel, **more)


@app.command()
def serve(
    host: Annotated[
        str, _option("HOST", "The address to bind. Any but loopback needs tokens.")
    ] = "127.0.0.1",
    port: Annotated[int, _option(None, "0 takes a free one.", min=0, max=65535)] = DEFAULT_PORT,
    data_dir: Annotated[
        Path | None, _option("DATA_DIR", "Where governance is kept. Default: in the user's data folder.")
    ] = None,
    review: Annotated[bool, _option("REVIEW", "Hide new instances until they are approved.")] = False,
    mirror: Annotated[
        list[str] | None, _option("MIRROR", "Follow every service of another registry.", metavar="URL")
    ] = None,
    nacos_port: Annotated[
        int | None, _option(None, "Serve Nacos clients: HTTP here, gRPC 1000 above.", min=1, max=64535)
    ] = None,
    expire_after: Annotated[
        float, _option("EXPIRE_AFTER", "Seconds to keep the governance of what is absent.", min=1)
    ] = 7 * 24 * 3600,
    limit: Annotated[
        list[str] | None, _option("LIMIT", "Change a limit, as in connections=50000.", metavar="NAME=N")
    ] = None,
    tokens_file: Annotated[Path | None, _option("TOKENS_FILE", "A TOML file of tokens.", "Access")] = None,
    tls_cert: Annotated[Path | None, _option("TLS_CERT", "The certificate chain.", "Access")] = None,
    tls_key: Annotated[Path | None, _option("TLS_KEY", "Its private key.", "Access")] = None,
    tls_client_ca: Annotated[
        Path | None, _option("TLS_CLIENT_CA", "Require client certificates from this CA.", "Access")
    ] = None,
    etcd: Annotated[
        str | None, _option("ETCD", "Join the cluster on this etcd.", "Cluster", metavar="URLS")
    ] = None,
    advertise: Annotated[
        str | None, _option("ADVERTISE", "This node's address.", "Cluster", metavar="HOST:PORT")
    ] = None,
) -> None:
    """Run the built-in registry, with its console."""
    given = dict(locals())
    from discovery.server import app as server
    from discovery.server.options import Limits, Options
    from discovery.server.tokens import configured_tokens

    try:
        limits = msgspec.convert(dict(each.partition("=")[::2] for each in limit or ()), Limits, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigurationError(
            f"bad --limit: {error}; there are {', '.join(Limits.__struct_fields__)}"
        ) from None
    given |= {"limits": limits, "mirror": tuple(mirror or ())}
    options = Options(**{name: given[name] for name in Options.__struct_fields__})
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("discovery").setLevel(logging.INFO)
    server.serve(options, configured_tokens(os.environ, tokens_file))
