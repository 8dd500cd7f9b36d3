"""`static://`: a fixed list, from the `static` setting or from the URL, as in `static://?orders=h1:80,h2:80`."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from discovery.backend import Cancel, ReadOnlyBackend, Sink
from discovery.errors import ConfigurationError
from discovery.model import Registration, ServiceInstance
from discovery.settings import Settings
from discovery.url import RegistryUrl

_DEFAULT_PORTS = {"http": 80, "https": 443}


class StaticBackend(ReadOnlyBackend):
    remote = False

    def __init__(self, url: RegistryUrl, settings: Settings) -> None:
        super().__init__(url, settings)
        if url.hosts or url.path:
            raise ConfigurationError(f"url {url} names no service: write static://?orders=host:port")
        self._services = {
            name: [_instance(name, entry) for entry in _split(entries)]
            for name, entries in (settings.static | url.options).items()
        }

    def get_instances(self, service_id: str) -> Sequence[ServiceInstance]:
        return self._services.get(service_id, ())

    def get_services(self) -> Sequence[str]:
        return list(self._services)

    def watch(self, service_id: str, sink: Sink[ServiceInstance]) -> Cancel:
        sink.replace(self.get_instances(service_id))
        return lambda: None

    def close(self) -> None:
        """There is no connection."""


def _split(entries: str | list[str | dict[str, Any]]) -> Sequence[str | dict[str, Any]]:
    return entries.replace(",", " ").split() if isinstance(entries, str) else entries


def _instance(name: str, entry: str | dict[str, Any]) -> ServiceInstance:
    try:
        if isinstance(entry, str):
            parts = urlsplit(entry if "://" in entry else f"http://{entry}")
            if parts.path.strip("/") or parts.query or parts.username:
                raise ValueError("an address has only a scheme, a host and a port")
            port = _DEFAULT_PORTS.get(parts.scheme) if parts.port is None else parts.port
            entry = {"scheme": parts.scheme, "host": parts.hostname, "port": port}
        return Registration(service_id=name, **entry).to_instance()
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"bad static instance of {name!r}: {error}") from None
