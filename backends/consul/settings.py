"""The URL's options, and the variables that Consul's own tools read."""

import os
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from discovery.errors import ConfigurationError
from discovery.settings import Settings
from discovery.url import RegistryUrl

_FILES = {"ca_file": "CONSUL_CACERT", "cert_file": "CONSUL_CLIENT_CERT", "key_file": "CONSUL_CLIENT_KEY"}


class Options(msgspec.Struct, frozen=True):
    datacenter: str | None = None
    query_tag: str | None = None
    tags: str = ""
    http_check: Annotated[str, Meta(pattern="^/")] | None = None
    ttl: Annotated[float, Meta(ge=3, le=86400)] = 8.0
    reap_after: Annotated[float, Meta(ge=60, le=365 * 86400)] = 60.0
    watches: Annotated[int, Meta(ge=0, le=1000)] = 8


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def switch(name: str, default: bool) -> bool:
    value = (variable(name) or str(default)).lower()
    if value not in ("1", "t", "true", "0", "f", "false"):
        raise ConfigurationError(f"{name} must be true or false; got {value!r:.80}")
    return value in ("1", "t", "true")


def with_environment(url: RegistryUrl, settings: Settings) -> RegistryUrl:
    """Fill in what the URL and the settings leave open."""
    found: dict[str, Any] = {field: variable(name) for field, name in _FILES.items()}
    found |= {"token": variable("CONSUL_HTTP_TOKEN"), "tls": switch("CONSUL_HTTP_SSL", False)}
    if not url.username and (login := variable("CONSUL_HTTP_AUTH")):
        found["username"], _, found["password"] = login.partition(":")
    if not url.hosts and (address := variable("CONSUL_HTTP_ADDR")):
        scheme, _, host = address.rpartition("://")
        if scheme not in ("", "http", "https"):
            raise ConfigurationError("CONSUL_HTTP_ADDR must be host:port, or an http:// or https:// URL")
        named = RegistryUrl.parse(f"consul://{host}", settings)
        found |= {"hosts": named.hosts, "path": named.path, "tls": found["tls"] or scheme == "https"}
    return msgspec.structs.replace(url, **{key: getattr(url, key) or value for key, value in found.items()})


def read_token(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read().strip()
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise ConfigurationError(f"cannot read CONSUL_HTTP_TOKEN_FILE ({path}): {cause}") from None
