"""Where etcd is: `http[s]://[user:password@]host:port[,...][/prefix][?option=value]`."""

import functools
from typing import Annotated, Self

import msgspec

from discovery.errors import ConfigurationError
from discovery.lifecycle.address import choose_address
from discovery.model import join_address
from discovery.settings import Settings
from discovery.url import RegistryUrl, split_urls

DEFAULT_PORT = 2379
DEFAULT_PREFIX = "/discovery"
FORMAT = "v1"


class _Query(msgspec.Struct):
    history: Annotated[float, msgspec.Meta(ge=0, le=365 * 24 * 3600)] = 300.0


class EtcdOptions(msgspec.Struct, frozen=True):
    url: RegistryUrl
    """Every endpoint, with the login, the certificates and the prefix."""
    history: float
    """Seconds of etcd's history to keep. With 0, compacting it is someone else's job."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """What one URL of a list says holds for all of them."""
        urls = [_parse_one(part) for part in split_urls(text if "://" in text else f"http://{text}")]
        shared = {}
        for name in ("path", "username", "password", "ca_file", "cert_file", "key_file", "options"):
            if given := [getattr(url, name) for url in urls if getattr(url, name)]:
                if any(value != given[0] for value in given):
                    raise ConfigurationError(f"the etcd URLs differ in their {name}: give it once")
                shared[name] = given[0]
        if len({url.scheme for url in urls}) > 1:
            raise ConfigurationError("the etcd URLs must be all http or all https")
        tls = any(url.tls or url.scheme == "https" for url in urls)
        hosts = tuple(host for url in urls for host in url.hosts)
        url = msgspec.structs.replace(urls[0], scheme="etcd", hosts=hosts, tls=tls, **shared)
        if tls:
            url.ssl_context()  # names a bad file, before any attempt to connect
        return cls(url, url.parse_options(_Query).history)

    @property
    def endpoints(self) -> list[str]:
        return [join_address(*address) for address in self.url.addresses(DEFAULT_PORT)]

    @property
    def prefix(self) -> bytes:
        return f"{self.url.path or DEFAULT_PREFIX}/{FORMAT}/".encode()


def _parse_one(text: str) -> RegistryUrl:
    url = RegistryUrl.parse(text, Settings())
    if url.scheme not in ("http", "https") or not url.hosts:
        raise ConfigurationError(f"the etcd URL {url} must be like http://host:2379 or https://host:2379")
    return url


@functools.cache
def advertised_address(advertise: str | None, host: str, port: int) -> str:
    """Where the other nodes reach this one."""
    if advertise:
        try:
            (address,) = RegistryUrl.parse(f"http://{advertise}", Settings()).addresses(port)
            if "/" not in advertise:
                return join_address(*address)
        except ValueError:
            pass
        raise ConfigurationError(f"--advertise must be HOST or HOST:PORT; got {advertise!r:.80}")
    if host in ("", "0.0.0.0", "::"):
        host = choose_address(Settings(), [host] if host else []).host
    return join_address(host, port)
