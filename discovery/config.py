"""Reads the settings. Strongest first: arguments, variables, the framework's configuration, the file."""

import functools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_origin

import msgspec

from discovery.balancing.settings import BalancingSettings
from discovery.errors import ConfigurationError, ValidationError
from discovery.model import check_metadata
from discovery.settings import Settings
from discovery.url import split_urls

logger = logging.getLogger("discovery")

PREFIX = "DISCOVERY_"
FILE_VARIABLE = "DISCOVERY_CONFIG"
DEFAULT_FILE = "discovery.toml"

# Kubernetes sets the first two kinds in every pod beside a Service named `discovery` or `discovery-*`.
_NOT_SETTINGS = re.compile(
    r"(\w+_)?PORT(_\d+_\w+=|=\w+://)|(\w+_)?SERVICE_(HOST|PORT)|PORT|SERVICE_|SERVER_|CONFIG="
)
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


class Given(NamedTuple):
    key: str
    value: Any
    origin: str


class Configuration(NamedTuple):
    settings: Settings
    origins: dict[str, str]
    """Where each setting that is not at its default came from."""


def load(
    arguments: Mapping[str, Any] | None = None, framework: Mapping[str, Any] | None = None
) -> Configuration:
    """`framework` is a whole Flask or Django configuration: only its `DISCOVERY_*` keys are read."""
    values, origins = _combine(
        *_from_file(),
        *_from_prefixed(framework or {}, "the app's configuration key"),
        *_from_prefixed(os.environ, "the environment variable"),
        *_from_arguments(arguments or {}),
    )
    return Configuration(Settings(**values), origins)


def convert(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Check arguments alone, and give them their settings' types."""
    return _combine(*_from_arguments(arguments))[0]


def _combine(*weakest_first: Given) -> tuple[dict[str, Any], dict[str, str]]:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for given in weakest_first:
        if given.key not in _types():
            raise ConfigurationError(_unknown(given, _closest(given.key)))
        if given.value is None:
            continue
        value = _convert(given)
        if isinstance(value, dict) and given.key in values:
            value = _merge(values[given.key], value)
        values[given.key], origins[given.key] = value, given.origin
    return values, origins


def _from_arguments(arguments: Mapping[str, Any]) -> list[Given]:
    return [Given(key, value, f"the argument {key}") for key, value in arguments.items()]


def _from_file() -> Iterator[Given]:
    named = os.environ.get(FILE_VARIABLE)
    path = named or DEFAULT_FILE
    if not named and not os.path.exists(path):
        return
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            table = tomllib.loads(file.read())
    except UnicodeDecodeError:
        raise ConfigurationError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise ConfigurationError(f"cannot read {path}: {error}") from None
    for key, value in table.items():
        yield Given(key, value, f"the file {path}")


def _from_prefixed(source: Mapping[str, Any], kind: str) -> Iterator[Given]:
    for name, value in source.items():
        if not str(name).startswith(PREFIX):
            continue
        if isinstance(value, str):
            value = value.strip() or None  # Compose and shells pass on an unset variable as a blank one
        given = Given(name.removeprefix(PREFIX).lower(), value, f"{kind} {name}")
        if given.key in _types():
            yield given
        elif not _NOT_SETTINGS.match(f"{name.removeprefix(PREFIX)}={value}"):
            # Other programs use this prefix too, so only a near miss is taken for a mistake.
            if closest := _closest(given.key, cutoff=0.85):
                raise ConfigurationError(_unknown(given, PREFIX + closest.upper()))
            _warn_once(_unknown(given, None))


def _convert(given: Given) -> Any:
    key, value, origin = given
    try:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str):
            value = _parse_text(key, value)
        if key == "metadata":
            return check_metadata(dict(_dotted(value)) if isinstance(value, Mapping) else value)
        if key == "services" and isinstance(value, Mapping):
            return {name: _service_settings(name, table) for name, table in value.items()}
        if key in ("token", "password") and isinstance(value, str):
            return value  # lax conversion would read "null" as no secret at all
        return msgspec.convert(value, _types()[key], strict=False)
    except (msgspec.MsgspecError, ValidationError) as error:
        raise ConfigurationError(f"bad value for {key!r} in {origin}: {error}") from None


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads the key `app.version` as a table within the table."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _service_settings(name: str, table: Mapping[str, Any]) -> dict[str, Any]:
    try:
        checked = msgspec.convert(table, BalancingSettings, strict=False)
    except msgspec.ValidationError as error:
        raise ValidationError(f"service {name!r}: {error}") from None
    return {key: getattr(checked, key) for key in table}


def _parse_text(key: str, text: str) -> Any:
    """Variables hold only text: a list is written `a,b`, a table `k=v,k=v`, and either as JSON."""
    if key == "url":
        return split_urls(text)
    kind = _types()[key]
    if kind is bool:
        return _SWITCHES.get(text.lower(), text)
    container = get_origin(kind)
    if container not in (dict, tuple):
        return text
    if text.startswith(("{", "[")):
        return msgspec.json.decode(text)
    items = [item.strip() for item in text.split(",") if item.strip()]
    if container is tuple:
        return items
    pairs = [item.partition("=") for item in items]
    if not all(equals for _, equals, _ in pairs):
        raise ValidationError("write key=value pairs with commas between them, or a JSON object")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _merge(weaker: dict[str, Any], stronger: dict[str, Any]) -> dict[str, Any]:
    return weaker | {
        key: _merge(weaker[key], value) if isinstance(value, dict) and key in weaker else value
        for key, value in stronger.items()
    }


@functools.cache
def _types() -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(Settings)}


def _closest(key: str, cutoff: float = 0.6) -> str | None:
    import difflib

    swapped = [name for name in _types() if sorted(name) == sorted(key)]
    return next(iter(swapped or difflib.get_close_matches(key.lower(), _types(), n=1, cutoff=cutoff)), None)


def _unknown(given: Given, suggestion: str | None) -> str:
    hint = f"; did you mean {suggestion}?" if suggestion else ""
    return f"unknown setting {given.key!r} in {given.origin}{hint}"


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
